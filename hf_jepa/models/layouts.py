"""Mappings between our tensor names and those in other libraries' checkpoints."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming


@dataclass(frozen=True)
class Layout:
    """Maps our module and tensor names to another library's. A name that is not listed is the same in both."""

    outer: Mapping[str, str]
    layers: str
    block: Mapping[str, str]
    qkv: tuple[str, ...]  # the modules that make up `attention.qkv_proj`
    gated: tuple[str, ...] = ()  # the modules that make up a gated `mlp.fc1`, if it is not stored as one
    squeezed: tuple[str, ...] = ()  # our tensors that are stored without their axes of length one
    absent: tuple[str, ...] = ()  # the endings of stored names that are left out, and count as zeros

    def stored_names(self, name: str) -> list[str]:
        if not (in_block := re.fullmatch(r"layers\.(\d+)\.(.+)", name)):
            return [_renamed(name, self.outer)]
        number, inner = in_block.groups()
        module, _, kind = inner.rpartition(".")
        if parts := {"attention.qkv_proj": self.qkv, "mlp.fc1": self.gated}.get(module):
            return [f"{self.layers}.{number}.{part}.{kind}" for part in parts]
        return [f"{self.layers}.{number}.{_renamed(inner, self.block)}"]

    def to_stored(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stored: dict[str, Tensor] = {}
        for name, tensor in tensors.items():
            names = self.stored_names(name)
            stored |= zip(names, (tensor.squeeze() if name in self.squeezed else tensor).chunk(len(names)), strict=True)
        return {name: tensor for name, tensor in stored.items() if not name.endswith(self.absent)}

    def from_stored(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        names = self.stored_names(name)
        parts = [torch.zeros_like(stored[names[0]]) if each.endswith(self.absent) else stored[each] for each in names]
        if name in self.squeezed:
            return parts[0].view(1, -1, parts[0].shape[-1])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def register(self, model_class: type) -> None:
        """Make `from_pretrained` and `save_pretrained` of `model_class` use this layout."""
        renamings = [WeightRenaming(re.escape(f"{self.layers}."), "layers.")]
        renamings += [WeightRenaming(theirs, ours) for ours, theirs in (*self.outer.items(), *self.block.items())]
        joinings = [
            WeightConverter(
                [f"{part}.{kind}" for part in self.qkv], f"attention.qkv_proj.{kind}", operations=[Concatenate(dim=0)]
            )
            for kind in ("weight", "bias")
        ]
        register_checkpoint_conversion_mapping(model_class.__name__, [*renamings, *joinings], overwrite=True)


def _renamed(name: str, names: Mapping[str, str]) -> str:
    ours = next((ours for ours in names if f"{name}.".startswith(f"{ours}.")), None)
    return name if ours is None else names[ours] + name.removeprefix(ours)


_PARTS = ("query", "key", "value")
_NORMS = {"layernorm_before": "norm1", "layernorm_after": "norm2"}
_SCALES = {"attention_scale": "layer_scale1.lambda1", "mlp_scale": "layer_scale2.lambda1"}
_PATCHES = {"embeddings.projection": "embeddings.patch_embeddings.projection"}

OWN = Layout({}, "layers", {}, ("attention.qkv_proj",))

VIT = Layout(  # also I-JEPA's
    _PATCHES,
    "encoder.layer",
    {"attention.o_proj": "attention.output.dense", "mlp.fc1": "intermediate.dense", "mlp.fc2": "output.dense"},
    tuple(f"attention.attention.{part}" for part in _PARTS),
)
DINOV2 = Layout(_PATCHES, "encoder.layer", _NORMS | _SCALES | {"attention.o_proj": "attention.output.dense"}, VIT.qkv)
GATED_DINOV2 = replace(DINOV2, block={**DINOV2.block, "mlp.fc1": "mlp.weights_in", "mlp.fc2": "mlp.weights_out"})
DINOV3 = Layout(
    {"embeddings.projection": "embeddings.patch_embeddings", "layernorm": "norm"},
    "layer",
    _NORMS | _SCALES | {"mlp.fc1": "mlp.up_proj", "mlp.fc2": "mlp.down_proj"},
    tuple(f"attention.{part}_proj" for part in "qkv"),
    absent=("attention.k_proj.bias",),
)
GATED_DINOV3 = replace(DINOV3, gated=("mlp.gate_proj", "mlp.up_proj"))
CLIP = Layout(
    {
        "embeddings.projection": "embeddings.patch_embedding",
        "embeddings.cls_token": "embeddings.class_embedding",
        "embeddings.position_embeddings": "embeddings.position_embedding.weight",
        "embeddings.pre_norm": "pre_layrnorm",
        "layernorm": "post_layernorm",
    },
    "encoder.layers",
    {"layernorm_before": "layer_norm1", "layernorm_after": "layer_norm2", "attention.o_proj": "self_attn.out_proj"},
    tuple(f"self_attn.{part}_proj" for part in "qkv"),
    squeezed=("embeddings.cls_token", "embeddings.position_embeddings"),
)  # also SigLIP's
VJEPA2_ENCODER = Layout(
    {"embeddings.projection": "encoder.embeddings.patch_embeddings.proj", "layernorm": "encoder.layernorm"},
    "encoder.layer",
    _NORMS | {"attention.o_proj": "attention.proj"},
    tuple(f"attention.{part}" for part in _PARTS),
)
VJEPA2_PREDICTOR = Layout(
    {
        "input_projection": "predictor.embeddings.predictor_embeddings",
        "mask_tokens": "predictor.embeddings.mask_tokens",
        "layernorm": "predictor.layernorm",
        "output_projection": "predictor.proj",
    },
    "predictor.layer",
    VJEPA2_ENCODER.block,
    VJEPA2_ENCODER.qkv,
)

# The training checkpoints of Meta's I-JEPA code and of TorchWM
REFERENCE_ENCODER = Layout(
    {"embeddings.projection": "patch_embed.proj", "embeddings.position_embeddings": "pos_embed", "layernorm": "norm"},
    "blocks",
    _NORMS | {"attention.o_proj": "attn.proj"},
    ("attn.qkv",),
)
REFERENCE_PREDICTOR = Layout(
    {
        "input_projection": "predictor_embed",
        "position_embeddings": "predictor_pos_embed",
        "layernorm": "predictor_norm",
        "output_projection": "predictor_proj",
    },
    "predictor_blocks",
    REFERENCE_ENCODER.block,
    REFERENCE_ENCODER.qkv,
)
