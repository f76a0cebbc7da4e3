"""Our models as the stock classes of transformers, and those as ours."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ..models import layouts
from ..models.encoder import JepaEncoder, JepaEncoderConfig
from ..models.transformer import check_plain_blocks
from ..models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ..models.video_predictor import JepaVideoPredictorConfig
from .files import OWN_VIDEO_TYPE

VIDEO_TYPES = ("vjepa2", OWN_VIDEO_TYPE)
# By model type: the class that `AutoModel` gives, and the layout of the encoder's weights.
KINDS = {
    "ijepa": ("IJepaModel", layouts.VIT),
    "vit": ("ViTModel", layouts.VIT),
    "dinov2": ("Dinov2Model", layouts.DINOV2),
    "vjepa2": ("VJEPA2Model", layouts.VJEPA2_ENCODER),
    OWN_VIDEO_TYPE: ("JepaVideoEncoder", layouts.VJEPA2_ENCODER),
}

_SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "layer_norm_eps", "patch_size")
# To build the untrained baseline again
_INITIAL_KEYS = ("initializer_range", "patch_initializer_range", "scale_init_by_depth")
_PREDICTOR_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_mask_tokens")
_OWN_PREDICTOR_KEYS = ("standardized_targets", "mask_token_per_group")


def model_type_of(config: Any) -> str:
    """Under which an encoder is exported."""
    if isinstance(config, JepaVideoEncoderConfig):
        return "vjepa2" if config.positions == "rope" else OWN_VIDEO_TYPE
    return "dinov2" if config.layer_scale else "vit" if config.class_token else "ijepa"


def as_stock(encoder: Any, predictor: Any) -> tuple[Any, dict[str, Tensor]]:
    """A stock config and its weights. Only `VJEPA2Model` has a place for the predictor."""
    config, kind = encoder.config, model_type_of(encoder.config)
    class_name, layout = KINDS[kind]
    own = dict(encoder.state_dict())
    if own.pop("embeddings.whitener", None) is not None:
        own["embeddings.projection.weight"] = encoder.embeddings.matrix().view_as(encoder.embeddings.projection.weight)
    tensors = layout.to_stored(own)
    values = _picked(config, *_SHAPE_KEYS, *_INITIAL_KEYS)
    if kind == "vjepa2":
        tensors |= layouts.VJEPA2_PREDICTOR.to_stored(predictor.state_dict())
        values |= {f"pred_{key}": getattr(predictor.config, key) for key in (*_PREDICTOR_KEYS, *_OWN_PREDICTOR_KEYS)}
        values |= {"crop_size": config.image_size, "frames_per_clip": config.num_frames}
        values |= {"mlp_ratio": _mlp_ratio(config), "pred_mlp_ratio": _mlp_ratio(predictor.config)}
        values |= _picked(config, "tubelet_size")
    elif kind == "dinov2":
        values |= _picked(config, "image_size", "num_channels") | {"mlp_ratio": _mlp_ratio(config)}
        tensors["embeddings.mask_token"] = torch.zeros(1, config.hidden_size)
    else:
        values |= _picked(config, "image_size", "num_channels", "intermediate_size")
    if kind == "vit":  # Without these, the stock class would pool through random weights.
        width = config.hidden_size
        tensors |= {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    return AutoConfig.for_model(kind, architectures=[class_name], dtype="float32", **values), tensors


def own_encoder(stored: dict[str, Any]) -> tuple[Any, Any]:
    """Our class and config for a `config.json` of one of `KINDS`."""
    kind = stored["model_type"]
    if kind == OWN_VIDEO_TYPE:
        return JepaVideoEncoder, JepaVideoEncoderConfig(**stored)
    values = _with_defaults(stored)
    check_plain_blocks(values)
    shared = {key: values[key] for key in (*_SHAPE_KEYS, *_INITIAL_KEYS) if key in values}
    if kind == "vjepa2":
        shared |= JepaVideoEncoderConfig.values_from_stock(values)
        return JepaVideoEncoder, JepaVideoEncoderConfig(**shared, tubelet_size=values["tubelet_size"])
    if not all(isinstance(values[key], int) for key in ("image_size", "patch_size")):
        raise ValueError("its image_size and patch_size must each be one number.")
    mlp = int(values["hidden_size"] * values["mlp_ratio"]) if kind == "dinov2" else values["intermediate_size"]
    return JepaEncoder, JepaEncoderConfig(
        **shared,
        image_size=values["image_size"],
        num_channels=values["num_channels"],
        intermediate_size=mlp,
        class_token=kind != "ijepa",
        layer_scale=kind == "dinov2",
    )


def own_predictor_config(stored: dict[str, Any], encoder: JepaVideoEncoderConfig) -> JepaVideoPredictorConfig:
    """For the predictor in a `VJEPA2Model`."""
    values = _with_defaults(stored)
    return JepaVideoPredictorConfig(
        **{key: values[f"pred_{key}"] for key in _PREDICTOR_KEYS},
        **{key: values.get(f"pred_{key}", False) for key in _OWN_PREDICTOR_KEYS},
        **_picked(encoder, "image_size", "patch_size", "num_frames", "tubelet_size", "layer_norm_eps"),
        intermediate_size=int(values["pred_hidden_size"] * values["pred_mlp_ratio"]),
        encoder_hidden_size=encoder.hidden_size,
    )


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    return AutoConfig.for_model(stored["model_type"]).to_dict() | stored


def _picked(config: Any, *keys: str) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys}


def _mlp_ratio(config: Any) -> float:
    """The stock classes round the product down, which a plain quotient may not survive."""
    whole, rest = divmod(config.intermediate_size, config.hidden_size)
    return (config.intermediate_size + 1e-6) / config.hidden_size if rest else whole
