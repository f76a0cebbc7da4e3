"""Tiny stock models to start from."""

import torch
import transformers

from tests.helpers import TINY

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
IMAGES = {**SHAPE, "image_size": 16, "intermediate_size": 24}
TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
TEXT |= {"bos_token_id": 0, "eos_token_id": 2}
PREDICTOR = {"pred_hidden_size": 12, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
CONFIGS = {
    "ijepa": IMAGES,
    "vit": IMAGES,
    "dinov2": {**SHAPE, "image_size": 16},
    "dinov2_with_registers": {**SHAPE, "image_size": 16, "num_register_tokens": 2},
    "dinov3_vit": {**IMAGES, "num_register_tokens": 2},
    "siglip_vision_model": IMAGES,
    "clip_vision_model": IMAGES,
    "siglip": {"vision_config": IMAGES, "text_config": TEXT},
    "clip": {"vision_config": IMAGES, "text_config": TEXT, "projection_dim": 8},
    "vjepa2": {**SHAPE, **PREDICTOR, "crop_size": 16, "frames_per_clip": 4, "mlp_ratio": 48 / 11},
}
PIXELS = {"image_mean": [0.3, 0.4, 0.5], "image_std": [0.2, 0.3, 0.4]}


@torch.no_grad()
def scrambled(model):
    """With no tensor left at zero or one, so that none can be dropped unnoticed."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_parent(folder, kind, auto_class=transformers.AutoModel, **changes):
    model = scrambled(auto_class.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)))
    model.save_pretrained(folder)
    if kind == "vjepa2":
        transformers.VJEPA2VideoProcessor(crop_size=16, **PIXELS).save_pretrained(folder)
    else:
        transformers.ViTImageProcessor(size=16, **PIXELS).save_pretrained(folder)
    return model


def starting_from(parent, more=None):
    unset = {key: None for key in TINY if key.startswith("model.")}
    return unset | {"model.init_from": parent, "max_steps": 0} | (more or {})


def adapting(parent, more=None):
    """A few steps that name no objective. What they train is exported, whatever 20 labels say of it."""
    settings = {"objective.name": None, "max_steps": 4, "objective.keep_parent_if_better": False}
    return starting_from(parent, settings | (more or {}))
