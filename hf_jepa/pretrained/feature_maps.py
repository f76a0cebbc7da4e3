"""An image encoder as a backbone of transformers, which gives its detectors and segmenters their feature maps."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.nn import functional as F
from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig

from ..backbones.stock.timm_backbone import import_timm
from ..backbones.vit.stock_formats import architecture_of, picked, stock_type
from ..common.errors import UsageError
from ..models import layouts
from ..models.encoder import JepaEncoder
from .encoder import Encoder
from .export import export_models
from .kinds import TIMM_TYPE, trained_backbone
from .loading import loading, quietly
from .parent import Parent
from .saved_model import SavedModel

LEVELS = 4  # the number of feature maps that most heads take
ADDED_NORMS = "hidden_states_norms"  # Some backbones norm each map, which their encoders do not.
LOADING = "from transformers import {name}\n\nbackbone = {name}.from_pretrained(name)"
TIMM_LOADING = """\
from safetensors.torch import load_file
from transformers import TimmBackbone

backbone = TimmBackbone.from_pretrained("local-dir:" + name, {arguments}).eval()
# That resets the statistics of batch norm, which this restores.
backbone.load_state_dict(load_file(name + "/{file}"), strict=False)"""
STATISTICS_FILE = "batch_norm.safetensors"
PIXIO = layouts.Layout(
    {"embeddings.projection": "embeddings.patch_embeddings.projection"},
    "layers",
    {},
    tuple(f"attention.{part}_proj" for part in "qkv"),
)


def write_backbone(saved: SavedModel, image_size: int, folder: Path) -> tuple[Any, str]:
    """Write the backbone to `folder` and load it again. Also returns Python that loads it from `name`."""
    if saved.config["model_type"] == TIMM_TYPE:
        return _write_timm(saved, folder)
    encoder = Parent.open(saved.name).encoder if saved.kind.can_be_parent else None
    if not isinstance(encoder, JepaEncoder):
        backbone = _from_pretrained(saved.name)
    elif stock_type(encoder.config) in ("dinov2", "dinov2_with_registers", "dinov3_vit"):
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            export_models({"": encoder}, Path(scratch), "", "")
            backbone = _from_pretrained(scratch)
    else:
        backbone = _as_pixio(trained_backbone(encoder).at_size(image_size), saved.name)
    for key in [key for key in vars(backbone.config) if key.startswith("hf_jepa_") or key == "auto_map"]:
        delattr(backbone.config, key)
    with quietly():
        backbone.save_pretrained(folder)
        loaded = type(backbone).from_pretrained(folder)
    return loaded, LOADING.format(name=type(backbone).__name__)


@torch.no_grad()
def largest_difference(backbone: Any, encoder: Encoder) -> tuple[float, float]:
    """The largest difference between the backbone's last map and the encoder's features, and their largest value."""
    shape = (2, encoder.prepare.reader.settings.num_channels, encoder.image_size, encoder.image_size)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected, found = encoder(noise, "dense"), backbone.eval()(noise).feature_maps[-1]
    if hasattr(backbone, ADDED_NORMS):
        expected = F.layer_norm(expected, expected.shape[-1:], eps=1e-6)
    if network := getattr(encoder.backbone.model, "timm_model", None):  # Its backbones end before any last layers.
        expected = network.forward_intermediates(noise, intermediates_only=True)[-1].movedim(1, -1)
    is_last = getattr(network, "output_fmt", None) == "NHWC"
    found = found if is_last else found.movedim(1, -1)
    return float((found - expected).abs().max()), float(expected.abs().max())


def _levels(count: int) -> list[int]:
    """Up to `LEVELS` evenly spaced stages, counted from 1, with the last among them."""
    return sorted({math.ceil(count * level / LEVELS) for level in range(1, LEVELS + 1)})


def _from_pretrained(name: str) -> Any:
    with loading(f"{name} as a backbone"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if type(config) not in MODEL_FOR_BACKBONE_MAPPING:
            raise UsageError(f"transformers has no backbone for the model type {config.model_type}.")
        config.out_indices = _levels(len(config.stage_names) - 1)
        options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
        backbone, report = MODEL_FOR_BACKBONE_MAPPING[type(config)].from_pretrained(name, **options)
    if missing := sorted(key for key in report["missing_keys"] if ADDED_NORMS not in key):
        raise UsageError(f"The backbone of {name} would lack {len(missing)} of its weights, such as {missing[0]}.")
    return backbone


def _as_pixio(encoder: JepaEncoder, name: str) -> Any:
    """Pixio is a plain ViT with a last norm and any number of class tokens, so it also fits one that has none."""
    own = encoder.config
    if (
        not own.only_attends
        or own.gated_mlp
        or own.num_register_tokens
        or architecture_of(own) not in ("jepa", "vit", "siglip")
    ):
        part = "a norm before its first block" if own.clip_embeddings else "its kind of block"
        raise UsageError(f"No backbone of transformers can give the features of {name}, as none has {part}.")
    shape = picked(own, "hidden_size", "num_hidden_layers", "num_attention_heads", "hidden_act", "layer_norm_eps")
    shape |= picked(own, "image_size", "patch_size", "num_channels")
    ratio = math.ceil(own.intermediate_size / own.hidden_size)
    config = AutoConfig.for_model("pixio", **shape, mlp_ratio=ratio, n_cls_tokens=int(own.class_token))
    config.out_indices = _levels(len(config.stage_names) - 1)
    backbone, tensors = MODEL_FOR_BACKBONE_MAPPING[type(config)](config), PIXIO.to_stored(encoder.state_dict())
    with torch.no_grad():
        for key, weight in backbone.named_parameters():
            if weight.numel():  # An MLP that is narrower than a whole multiple gets idle units.
                stored = tensors[key.removeprefix("pixio.")]
                weight.zero_()[tuple(map(slice, stored.shape))] = stored
    return backbone


def _write_timm(saved: SavedModel, folder: Path) -> tuple[Any, str]:
    from transformers import TimmBackbone

    encoder = Parent.open(saved.name).encoder
    export_models({"": encoder}, folder, "", "")
    stages = list(range(len(getattr(encoder.timm_model, "feature_info", ()))))
    kept = stages[-LEVELS:] if len(stages) <= LEVELS + 1 else [stage - 1 for stage in _levels(len(stages))]
    options = {"num_channels": encoder.config.num_channels, "out_indices": kept}
    with loading(f"{saved.name} as a backbone"):
        backbone = TimmBackbone.from_pretrained(f"local-dir:{folder}", **options)
        network = import_timm().create_model(
            f"local-dir:{folder}", pretrained=True, features_only=True, out_indices=kept
        )
    statistics = {f"_backbone.{name}": tensor for name, tensor in network.state_dict().items() if ".running_" in name}
    save_file(statistics, folder / STATISTICS_FILE)
    backbone.load_state_dict(statistics, strict=False)
    arguments = ", ".join(f"{key}={value}" for key, value in options.items())
    return backbone, TIMM_LOADING.format(arguments=arguments, file=STATISTICS_FILE)
