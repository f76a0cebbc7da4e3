"""Translating between the configs of our ViT and those of the stock classes of transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ...models import layouts
from ...models.configuration import check_plain_blocks
from ...models.encoder import JepaEncoder, JepaEncoderConfig
from ...models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ...models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig

PLACEHOLDER_KEY = "pred_is_placeholder"  # in the config of a `VJEPA2Model` whose run had no predictor

_SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "layer_norm_eps", "patch_size")
# Saved so that the untrained baseline can be initialised in the same way.
_INITIAL_KEYS = ("initializer_range", "patch_initializer_range", "scale_init_by_depth")
_PREDICTOR_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_mask_tokens")
_OWN_PREDICTOR_KEYS = ("standardized_targets", "mask_token_per_group")


def stock_config(config: Any, kind: str, predictor: Any) -> tuple[Any, dict[str, Tensor]]:
    """The stock config of the model type `kind`, and the weights that its class has beyond our encoder's."""
    tensors: dict[str, Tensor] = {}
    values = picked(config, *_SHAPE_KEYS, *_INITIAL_KEYS)
    if kind == "vjepa2":
        values[PLACEHOLDER_KEY] = predictor is None
        predictor = predictor or _placeholder_predictor(config)
        tensors |= layouts.VJEPA2_PREDICTOR.to_stored(predictor.state_dict())
        values |= {f"pred_{key}": getattr(predictor.config, key) for key in (*_PREDICTOR_KEYS, *_OWN_PREDICTOR_KEYS)}
        values |= {"crop_size": config.image_size, "frames_per_clip": config.num_frames}
        values |= {"mlp_ratio": config.stock_mlp_ratio, "pred_mlp_ratio": predictor.config.stock_mlp_ratio}
        values |= picked(config, "tubelet_size")
    elif kind == "dinov2":
        values |= picked(config, "image_size", "num_channels") | {"mlp_ratio": config.stock_mlp_ratio}
        tensors["embeddings.mask_token"] = torch.zeros(1, config.hidden_size)
    else:
        values |= picked(config, "image_size", "num_channels", "intermediate_size")
    if kind == "vit":  # Without these, the stock class would pool through random weights.
        width = config.hidden_size
        tensors |= {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    return AutoConfig.for_model(kind, **values), tensors


def _placeholder_predictor(encoder: Any) -> JepaVideoPredictor:
    """Build an all-zero predictor, because `VJEPA2Model` always has one. transformers 4 cannot run a smaller one."""
    shape = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 12}
    with torch.device("meta"):
        predictor = JepaVideoPredictor(JepaVideoPredictorConfig(**shape, encoder_hidden_size=encoder.hidden_size))
    zeros = {name: torch.zeros(tensor.shape) for name, tensor in predictor.state_dict().items()}
    predictor.load_state_dict(zeros, assign=True)
    return predictor


def own_encoder(stored: dict[str, Any]) -> tuple[Any, Any]:
    """Return our encoder class and its config for the contents of a ViT's `config.json`."""
    kind = stored["model_type"]
    if kind == JepaVideoEncoderConfig.model_type:
        return JepaVideoEncoder, JepaVideoEncoderConfig(**stored)
    if kind == JepaEncoderConfig.model_type:
        return JepaEncoder, JepaEncoderConfig(**stored)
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
    """Return our config for the predictor inside a `VJEPA2Model`."""
    values = _with_defaults(stored)
    return JepaVideoPredictorConfig(
        **{key: values[f"pred_{key}"] for key in _PREDICTOR_KEYS},
        **{key: values.get(f"pred_{key}", False) for key in _OWN_PREDICTOR_KEYS},
        **picked(encoder, "image_size", "patch_size", "num_frames", "tubelet_size", "layer_norm_eps"),
        intermediate_size=int(values["pred_hidden_size"] * values["pred_mlp_ratio"]),
        encoder_hidden_size=encoder.hidden_size,
    )


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    return AutoConfig.for_model(stored["model_type"]).to_dict() | stored


def picked(config: Any, *keys: str) -> dict[str, Any]:
    return {key: getattr(config, key) for key in keys}
