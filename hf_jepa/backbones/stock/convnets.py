"""The ResNet and ConvNeXt of transformers, with the rules that choose their shapes."""

import json
import math
from typing import Any, ClassVar, NamedTuple

from torch import nn
from transformers import AutoConfig

from ...common.errors import UsageError, did_you_mean
from ..settings import ModelSettings
from .backbone import StockBackbone

STEM_STRIDE, MAX_STAGES = 4, 4  # Each stage after the first halves the grid and doubles the width.
WANTED_GRID = 4  # Small images get fewer stages, so that this many cells remain along a side.
MAX_BLOCKS = 1000


class Preset(NamedTuple):
    first_width: int
    depths: tuple[int, ...]  # the number of blocks in each stage


class ConvNet(StockBackbone):
    model_type: ClassVar[str]
    shape_keys: ClassVar[tuple[str, ...]]  # those of its config that `model.backbone_config` may hold
    presets: ClassVar[dict[str, Preset]]

    @classmethod
    def choose_shape(cls, model: ModelSettings, image_size: int, has_gpu: bool) -> None:
        model.fill(image_size=image_size, size="tiny" if has_gpu else "nano")
        if model.is_set("backbone_config"):
            return
        strides = [STEM_STRIDE * 2**stage for stage in range(MAX_STAGES)]
        fitting = max((stride for stride in strides if WANTED_GRID * stride <= model.image_size), default=STEM_STRIDE)
        model.fill(patch_size=fitting)
        if model.patch_size not in strides:
            raise UsageError(f"model.patch_size is the stride of a {cls.model_type}: one of {strides}.")
        stages, preset = strides.index(model.patch_size) + 1, cls.presets[model.size]
        model.fill(hidden_size=preset.first_width * 2 ** (stages - 1), num_hidden_layers=sum(preset.depths[:stages]))
        if (blocks := model.num_hidden_layers) < stages:
            raise UsageError(f"A stride of {model.patch_size} needs {stages} blocks. Raise model.num_hidden_layers.")
        evenly = [(blocks + stage) // stages for stage in range(stages)]
        depths = list(preset.depths[:stages]) if sum(preset.depths[:stages]) == blocks else evenly
        widths = [4 * math.ceil(model.hidden_size / 2**halvings / 4) for halvings in reversed(range(stages))]
        values = {"hidden_sizes": widths, "depths": depths, **cls._other_values(model, widths)}
        model.fill(backbone_config=json.dumps(values, sort_keys=True))

    @classmethod
    def _other_values(cls, model: ModelSettings, widths: list[int]) -> dict[str, Any]:
        return {}

    @classmethod
    def config(cls, model: ModelSettings, channels: int, head: dict[str, Any]) -> Any:
        values = json.loads(model.backbone_config)
        if unknown := sorted(values.keys() - set(cls.shape_keys)):
            advice = did_you_mean(unknown[0], cls.shape_keys)
            raise UsageError(f"model.backbone_config: a {cls.model_type} has no {unknown[0]}.{advice}")
        config = AutoConfig.for_model(cls.model_type, **values, **head, num_channels=channels)
        config.update({"image_size": model.image_size})
        if len(config.depths) != len(config.hidden_sizes) or min(config.depths) < 1:
            raise UsageError("model.backbone_config needs a width and at least one block for each stage.")
        if sum(config.depths) > MAX_BLOCKS:
            raise UsageError(f"A {cls.model_type} may have {MAX_BLOCKS:,} blocks. Lower model.num_hidden_layers.")
        return config

    def shape(self) -> tuple[str, dict[str, Any]]:
        return self.model_type, {key: getattr(self.model.config, key) for key in self.shape_keys}

    @property
    def width(self) -> int:
        return self.model.config.hidden_sizes[-1]


class ResNet(ConvNet):
    model_type = "resnet"
    shape_keys = (
        *("embedding_size", "hidden_sizes", "depths", "layer_type", "hidden_act"),
        *("downsample_in_first_stage", "downsample_in_bottleneck"),
    )
    presets = {  # With four stages, those from `micro` on are ResNet-10, 18, 34, 50, 101, 152 and 200.
        "nano": Preset(32, (1, 1, 1, 1)),
        "micro": Preset(64, (1, 1, 1, 1)),
        "tiny": Preset(64, (2, 2, 2, 2)),
        "small": Preset(64, (3, 4, 6, 3)),
        "base": Preset(256, (3, 4, 6, 3)),
        "large": Preset(256, (3, 4, 23, 3)),
        "huge": Preset(256, (3, 8, 36, 3)),
        "giant": Preset(256, (3, 24, 36, 3)),
    }

    @classmethod
    def _other_values(cls, model: ModelSettings, widths: list[int]) -> dict[str, Any]:
        if cls.presets[model.size].first_width > 64:
            return {"layer_type": "bottleneck", "embedding_size": widths[0] // 4}
        return {"layer_type": "basic", "embedding_size": widths[0]}

    @classmethod
    def config(cls, model: ModelSettings, channels: int, head: dict[str, Any]) -> Any:
        if model.drop_path_rate:
            raise UsageError("A resnet has no stochastic depth. Leave model.drop_path_rate out.")
        return super().config(model, channels, head)

    @property
    def stride(self) -> int:
        config = self.model.config
        return STEM_STRIDE * 2 ** (len(config.depths) - 1 + config.downsample_in_first_stage)

    def stages(self) -> list[nn.Module]:
        blocks = [block for stage in self.model.encoder.stages for block in stage.layers]
        return [self.model.embedder, *blocks, self.model.pooler]


class ConvNext(ConvNet):
    model_type = "convnext"
    shape_keys = (
        *("patch_size", "num_stages", "hidden_sizes", "depths"),
        *("hidden_act", "layer_norm_eps", "layer_scale_init_value"),
    )
    presets = {  # With four stages, those from `micro` on are ConvNeXt-Atto, T, S, B, L, XL and H.
        "nano": Preset(32, (1, 1, 1, 1)),
        "micro": Preset(40, (2, 2, 6, 2)),
        "tiny": Preset(96, (3, 3, 9, 3)),
        "small": Preset(96, (3, 3, 27, 3)),
        "base": Preset(128, (3, 3, 27, 3)),
        "large": Preset(192, (3, 3, 27, 3)),
        "huge": Preset(256, (3, 3, 27, 3)),
        "giant": Preset(352, (3, 3, 27, 3)),
    }

    @classmethod
    def _other_values(cls, model: ModelSettings, widths: list[int]) -> dict[str, Any]:
        return {"num_stages": len(widths)}

    @classmethod
    def config(cls, model: ModelSettings, channels: int, head: dict[str, Any]) -> Any:
        config = super().config(model, channels, head)
        config.update({"drop_path_rate": model.drop_path_rate, "num_stages": len(config.depths)})
        return config

    @property
    def stride(self) -> int:
        config = self.model.config
        return config.patch_size * 2 ** (config.num_stages - 1)

    def stages(self) -> list[nn.Module]:
        blocks = [
            block if number else nn.ModuleList([stage.downsampling_layer, block])
            for stage in self.model.encoder.stages
            for number, block in enumerate(stage.layers)
        ]
        return [self.model.embeddings, *blocks, self.model.layernorm]
