"""Translating between the configs of our ViT and those of the stock classes of transformers."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from ...models import layouts
from ...models.configuration import check_plain_blocks
from ...models.encoder import JepaEncoder, JepaEncoderConfig
from ...models.positions import ROTARY_BASE_2D
from ...models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ...models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig

PLACEHOLDER_KEY = "pred_is_placeholder"  # in the config of a `VJEPA2Model` whose run had no predictor

PARTS = {  # the switches of our config that each `model.architecture` turns on
    "jepa": set(),
    "vit": {"class_token"},
    "dinov2": {"class_token", "layer_scale"},
    "clip": {"class_token", "clip_embeddings"},
    "dinov3": {"class_token", "layer_scale", "rotary_positions"},
    "siglip": {"attention_pool"},
}
_ARCHITECTURES = {  # by stock model type
    "ijepa": "jepa",
    "vit": "vit",
    "dinov2": "dinov2",
    "dinov2_with_registers": "dinov2",
    "dinov3_vit": "dinov3",
    "siglip_vision_model": "siglip",
    "clip_vision_model": "clip",
}
_ACTIVATIONS = ("gelu", "quick_gelu", "gelu_pytorch_tanh", "silu")
_ONLY_VALUES = {  # of stock keys for which our blocks have no option
    **dict.fromkeys(("query_bias", "value_bias", "proj_bias", "mlp_bias", "vision_use_head"), True),
    "key_bias": False,
    "rope_theta": ROTARY_BASE_2D,
}
_SHAPE_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "layer_norm_eps", "patch_size")
# Saved so that the untrained baseline can be initialised in the same way.
_INITIAL_KEYS = ("initializer_range", "patch_initializer_range", "scale_init_by_depth")
_PREDICTOR_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_mask_tokens")
_OWN_PREDICTOR_KEYS = ("standardized_targets", "mask_token_per_group")


def architecture_of(config: Any) -> str:
    """The `model.architecture` of one of our encoders."""
    parts = {part for each in PARTS.values() for part in each if getattr(config, part, False)}
    return max((name for name in PARTS if PARTS[name] <= parts), key=lambda name: len(PARTS[name]))


def stock_type(config: JepaEncoderConfig) -> str | None:
    """The stock model type that can represent an image encoder, if any. CLIP's would need its text tower."""
    architecture, has_registers = architecture_of(config), config.num_register_tokens > 0
    if not config.only_attends or config.pre_logits:
        return None
    if architecture == "dinov3":
        return "dinov3_vit"
    if architecture == "dinov2":
        is_swiglu = config.gated_mlp and config.hidden_act == "silu" and config.intermediate_size % 8 == 0
        return ("dinov2_with_registers" if has_registers else "dinov2") if is_swiglu or config.is_stock else None
    if architecture == "siglip":
        return None if config.gated_mlp else "siglip_vision_model"
    return {"jepa": "ijepa", "vit": "vit"}.get(architecture) if config.is_stock and not has_registers else None


def stock_config(config: Any, kind: str, predictor: Any) -> tuple[Any, dict[str, Tensor]]:
    """The stock config of the model type `kind`, and the weights that its class has beyond our encoder's."""
    values, width = picked(config, *_SHAPE_KEYS, *_INITIAL_KEYS), config.hidden_size
    if kind == "vjepa2":
        values[PLACEHOLDER_KEY] = predictor is None
        predictor = predictor or _placeholder_predictor(config)
        values |= {f"pred_{key}": getattr(predictor.config, key) for key in (*_PREDICTOR_KEYS, *_OWN_PREDICTOR_KEYS)}
        values |= {"crop_size": config.image_size, "frames_per_clip": config.num_frames}
        values |= {"mlp_ratio": config.stock_mlp_ratio, "pred_mlp_ratio": predictor.config.stock_mlp_ratio}
        values |= picked(config, "tubelet_size")
        return AutoConfig.for_model(kind, **values), layouts.VJEPA2_PREDICTOR.to_stored(predictor.state_dict())

    tensors: dict[str, Tensor] = {}
    values |= picked(config, "image_size", "num_channels")
    if _ARCHITECTURES[kind] == "dinov2":
        values |= {"mlp_ratio": _swiglu_ratio(config) if config.gated_mlp else config.stock_mlp_ratio}
        values |= {"use_swiglu_ffn": config.gated_mlp}
        tensors["embeddings.mask_token"] = torch.zeros(1, width)
    else:
        values |= picked(config, "intermediate_size", "hidden_act")
    if kind in ("dinov2_with_registers", "dinov3_vit"):
        values |= picked(config, "num_register_tokens")
    if kind == "dinov3_vit":
        values["use_gated_mlp"] = config.gated_mlp
        tensors["embeddings.mask_token"] = torch.zeros(1, 1, width)
        if not config.num_register_tokens:
            tensors["embeddings.register_tokens"] = torch.zeros(1, 0, width)
    if kind == "vit":  # Without these, the stock class would pool through random weights.
        tensors |= {"pooler.dense.weight": torch.eye(width), "pooler.dense.bias": torch.zeros(width)}
    return AutoConfig.for_model(kind, **values), tensors


def _swiglu_size(width: int, mlp_ratio: float) -> int:
    """DINOv2's SwiGLU keeps two thirds of the usual size, rounded up to a multiple of 8."""
    return 8 * math.ceil(int(int(width * mlp_ratio) * 2 / 3) / 8)


def _swiglu_ratio(config: JepaEncoderConfig) -> float:
    exact = 1.5 * config.intermediate_size / config.hidden_size
    return int(exact) if _swiglu_size(config.hidden_size, int(exact)) == config.intermediate_size else exact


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
    shared = {key: values[key] for key in (*_SHAPE_KEYS, *_INITIAL_KEYS) if key in values}
    if kind == "vjepa2":
        shared |= JepaVideoEncoderConfig.values_from_stock(values)
        return JepaVideoEncoder, JepaVideoEncoderConfig(**shared, tubelet_size=values["tubelet_size"])
    if not all(isinstance(values[key], int) for key in ("image_size", "patch_size")):
        raise ValueError("its image_size and patch_size must each be one number.")
    architecture = _ARCHITECTURES[kind]
    takes_any_activation = architecture in ("clip", "dinov3", "siglip") and values["hidden_act"] in _ACTIVATIONS
    check_plain_blocks(values, **_ONLY_VALUES, hidden_act=values["hidden_act"] if takes_any_activation else "gelu")
    shared |= {key: values[key] for key in ("image_size", "num_channels", "num_register_tokens") if key in values}
    shared |= dict.fromkeys(PARTS[architecture], True) | {"learned_positions": architecture == "clip"}
    return JepaEncoder, JepaEncoderConfig(**shared, **_own_mlp(values, architecture))


def _own_mlp(values: dict[str, Any], architecture: str) -> dict[str, Any]:
    if architecture != "dinov2":
        is_gated = values.get("use_gated_mlp", False)
        return {key: values[key] for key in ("intermediate_size", "hidden_act")} | {"gated_mlp": is_gated}
    width, ratio = values["hidden_size"], values["mlp_ratio"]
    if values["use_swiglu_ffn"]:
        return {"intermediate_size": _swiglu_size(width, ratio), "hidden_act": "silu", "gated_mlp": True}
    return {"intermediate_size": int(width * ratio)}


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
