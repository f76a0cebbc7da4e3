"""The choices and `data.*` keys that the commands take. It imports no torch, so that `--help` is quick."""

from ..data.settings import CAPTION_KEYS, VIDEO_KEYS

POOLINGS = ("mean", "last4", "dense", "cls", "aligned", "pooler", "auto")
EXPORT_POOLINGS = ("mean", "cls", "aligned", "pooler", "auto")
EXPORT_FORMATS = ("onnx", "backbone")
SEGMENT = "segment"  # the probe on masks

_READING_KEYS = (
    "split",
    "config",
    "revision",
    "image_column",
    "label_column",
    "root",
    "mask_name",
    "spans",
    "media",
    "streaming",
    "shrink_to",
    "max_pixels",
    "max_unreadable",
    *VIDEO_KEYS,
)
READING_FLAGS = tuple(f"data.{key}" for key in _READING_KEYS)
IMAGE_READING_FLAGS = tuple(f"data.{key}" for key in _READING_KEYS if key not in (*VIDEO_KEYS, "media"))
SHOW_FLAGS = ("data.frame_rate", "data.frame_stride", "data.folder_frame_rate")
_BAND_FLAGS = ("data.bands", "data.intensity_window")
EMBED_FLAGS = (*READING_FLAGS, *_BAND_FLAGS, "data.caption_column")
_SCORING_KEYS = ("label_type", "eval_split", "holdout", "holdout_seed", "group_column", *CAPTION_KEYS)
EVAL_FLAGS = (*READING_FLAGS, *_BAND_FLAGS, "data.ignore_index", *(f"data.{key}" for key in _SCORING_KEYS))
SEARCH_FLAGS = tuple(flag for flag in (*READING_FLAGS, *_BAND_FLAGS) if flag != "data.label_column")
PREDICT_FLAGS = (*READING_FLAGS, *_BAND_FLAGS, "data.label_type", "data.group_column")
SELECT_FLAGS = (*READING_FLAGS, *_BAND_FLAGS, "data.label_type")
ANOMALY_FLAGS = tuple(
    flag
    for flag in (*READING_FLAGS, *_BAND_FLAGS, "data.ignore_index", "data.group_column")
    if flag not in ("data.streaming", "data.shrink_to")
)
_NOT_FOR_MASKS = (*VIDEO_KEYS, "spans", "label_column")
SEGMENT_FLAGS = tuple(flag for flag in ANOMALY_FLAGS if flag.removeprefix("data.") not in _NOT_FOR_MASKS)
