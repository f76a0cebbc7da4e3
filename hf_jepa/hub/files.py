"""The files of an export."""

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
CARD_FILE = "README.md"
RESULTS_FILE = "results.json"

RUN_ID_KEY = "hf_jepa_run_id"  # in config.json: tells this run's model from another's
MODEL_PLACEHOLDER = '"path/to/this/folder"'  # in the card, until a push knows the repository

PUBLISHED_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    "preprocessor_config.json",
    "modeling_pooled_ijepa.py",
    CARD_FILE,
    RESULTS_FILE,
    f"predictor/{CONFIG_FILE}",
    f"predictor/{WEIGHTS_FILE}",
)
"""All that a push may upload. The recipe and the logs stay behind, because they name local paths."""
