"""The files of an export."""

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PROCESSOR_FILE = "preprocessor_config.json"
VIDEO_PROCESSOR_FILE = "video_preprocessor_config.json"
PREDICTOR_FOLDER = "predictor"
POOLED_CODE = "modeling_pooled_ijepa.py"
OWN_VIDEO_TYPE = "jepa_video_encoder"  # the model type that comes with VIDEO_CODE
VIDEO_CODE = ("video_encoder.py", "video_transformer.py", "transformer.py", "positions.py", "layouts.py")
CARD_FILE = "README.md"
RESULTS_FILE = "results.json"

RUN_ID_KEY = "hf_jepa_run_id"  # in config.json: tells this run's model from another's
OBJECTIVE_KEY = "hf_jepa_objective"  # in config.json: the method that trained it
MODEL_PLACEHOLDER = '"path/to/this/folder"'  # in the card, until a push knows the repository

PUBLISHED_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    PROCESSOR_FILE,
    VIDEO_PROCESSOR_FILE,
    POOLED_CODE,
    *VIDEO_CODE,
    CARD_FILE,
    RESULTS_FILE,
    f"{PREDICTOR_FOLDER}/{CONFIG_FILE}",
    f"{PREDICTOR_FOLDER}/{WEIGHTS_FILE}",
)
"""All that a push may upload. The recipe and the logs stay behind, because they name local paths."""
