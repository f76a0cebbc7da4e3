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
    "vit_mae": IMAGES,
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
_NO_VIT = {key: None for key in TINY if key.startswith("model.")}
_CONVNET = _NO_VIT | {"model.image_size": 16, "model.patch_size": 8, "model.hidden_size": 16}
STOCK = {  # tiny encoders of other libraries, to train from random weights
    "resnet": _CONVNET | {"model.architecture": "resnet"},
    "convnext": _CONVNET | {"model.architecture": "convnext"},
    "timm": _NO_VIT | {"model.architecture": "timm/test_efficientnet"},
    "timm_vit": _NO_VIT | {"model.architecture": "timm/test_vit", "model.image_size": 32},
}


@torch.no_grad()
def scrambled(model):
    """With no tensor left at zero or one, so that none can be dropped unnoticed."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_parent(folder, kind, auto_class=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    model = scrambled(auto_class.from_config(transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)))
    model.save_pretrained(folder)
    if kind == "vjepa2":
        transformers.VJEPA2VideoProcessor(crop_size=16, **PIXELS).save_pretrained(folder)
    else:
        transformers.ViTImageProcessor(size=16, **PIXELS).save_pretrained(folder)
    return model


def save_convnet(folder, kind):
    """A classifier with the processor of the published ones."""
    torch.manual_seed(0)
    own = {"embedding_size": 8} if kind == "resnet" else {"num_stages": 2}
    config = transformers.AutoConfig.for_model(kind, hidden_sizes=[8, 16], depths=[1, 1], **own)
    model = scrambled(transformers.AutoModelForImageClassification.from_config(config))
    model.save_pretrained(folder)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, **PIXELS).save_pretrained(folder)
    return model


def save_timm(folder):
    """A classifier as timm publishes them."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3)
    model(torch.randn(4, 3, 64, 64))  # moves the statistics of batch norm from their defaults
    model.eval()
    model.pretrained_cfg |= {"input_size": (3, 64, 64), "crop_pct": 0.95}
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    return model


def starting_from(parent, more=None):
    return _NO_VIT | {"model.init_from": parent, "max_steps": 0} | (more or {})


def adapting(parent, more=None):
    """A few steps that name no objective. What they train is exported, whatever 20 labels say of it."""
    settings = {"objective.name": None, "max_steps": 4, "objective.keep_parent_if_better": False}
    return starting_from(parent, settings | (more or {}))
