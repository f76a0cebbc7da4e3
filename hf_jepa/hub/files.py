"""The names of the files in an exported model."""

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
PROCESSOR_FILE = "preprocessor_config.json"
VIDEO_PROCESSOR_FILE = "video_preprocessor_config.json"
HEAD_FILE = "head.safetensors"  # of an anomaly detector or a segmenter
PREDICTOR_FOLDER = "predictor"
POOLED_CODE = "modeling_pooled_ijepa.py"
ENTRY_CODE = "modeling_jepa.py"  # written for each export; it imports the others
MODEL_CODE = (  # Earlier releases' exports have exactly these, so the models may import no other file.
    ENTRY_CODE,
    *("encoder.py", "video_encoder.py", "classifiers.py", "transformer.py", "video_transformer.py", "configuration.py"),
    *("mixer.py", "attention.py", "s5.py", "mttt.py", "scan_orders.py", "positions.py", "layouts.py"),
)
DUAL_CODE = ("dual_encoder.py", "slow_fast.py", "time_pooling.py", "video_text_processor.py")  # besides MODEL_CODE
JOINT_PROCESSOR_FILE = "processor_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
DUAL_FILES = (*DUAL_CODE, JOINT_PROCESSOR_FILE, *TOKENIZER_FILES)
GENERATIVE_CODE = (  # besides MODEL_CODE
    *("slot_tokenizer.py", "slot_decoder.py", "slot_prior.py", "prior_head.py"),
    *("generative.py", "flow.py", "predictor.py", "standardizer.py"),
)
CLIP_CLASSIFIER_CODE = ("clip_classifier.py", "time_pooling.py")  # besides MODEL_CODE
# Only some kinds of model have these. In the folder of any other kind, files with these names are the user's.
OPTIONAL_FILES = tuple(dict.fromkeys((*MODEL_CODE, *DUAL_FILES, *GENERATIVE_CODE, *CLIP_CLASSIFIER_CODE)))
CARD_FILE = "README.md"
RESULTS_FILE = "results.json"

RUN_ID_KEY = "hf_jepa_run_id"  # in config.json: tells this run's model from another's
OBJECTIVE_KEY = "hf_jepa_objective"  # in config.json: the method that trained it
TWO_VIEWS_KEY = "hf_jepa_two_views"  # I-JEPA trained it with `objective.two_views`.
POOLING_KEY = "hf_jepa_pooling"  # in config.json: how its features were pooled when it was scored
CLIPS_KEY = "hf_jepa_clips"  # in config.json: how its clips were read, and pooled over time, when it was scored
WINDOW_KEY = "hf_jepa_window_seconds"  # in config.json of a video classifier: the length of its labelled clips
LABEL_TYPE_KEY = "hf_jepa_label_type"  # in config.json of a classifier that predicts tags or a number
VERSION_KEY = "hf_jepa_version"  # in config.json: for any later migration
MODEL_PLACEHOLDER = '"path/to/this/folder"'  # in the card, until a push knows the repository

PUBLISHED_FILES = (
    CONFIG_FILE,
    WEIGHTS_FILE,
    PROCESSOR_FILE,
    VIDEO_PROCESSOR_FILE,
    POOLED_CODE,
    *OPTIONAL_FILES,
    CARD_FILE,
    RESULTS_FILE,
    f"{PREDICTOR_FOLDER}/{CONFIG_FILE}",
    f"{PREDICTOR_FOLDER}/{WEIGHTS_FILE}",
)
"""All files that a push may upload. The recipe and the logs are left out, because they name local paths."""
