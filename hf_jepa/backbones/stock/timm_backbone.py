"""Any image model of timm as a backbone. timm is optional, so it is imported where it is used."""

import json
import math
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from ...common.errors import UsageError, did_you_mean
from ..settings import TIMM_PREFIX, ModelSettings
from .backbone import StockBackbone, Trace, channels_last

SMALLEST_AUTO_SIZE = 64  # Most of its models have a stride of 32.
RUN_ARGUMENTS = ("in_chans", "img_size", "drop_path_rate")  # those of `timm.create_model` that other settings decide


def import_timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise UsageError("A timm model needs the timm extra of hf_jepa: pip install timm") from error
    return timm


def default_input(architecture: str) -> dict[str, Any]:
    """How timm prepares images for an architecture. It says whether only one size is taken."""
    timm = import_timm()
    if not timm.is_model(architecture):
        raise UsageError(f"timm has no model {architecture}.{did_you_mean(architecture, timm.list_models())}")
    found = timm.models.get_pretrained_cfg(architecture)
    keys = ("input_size", "fixed_input_size", "first_conv", "classifier")
    return {key: getattr(found or timm.models.PretrainedCfg(), key) for key in keys}


class Timm(StockBackbone):
    """Wraps a `TimmEncoder`, whose features may be a grid with its channels first or last, or tokens."""

    @classmethod
    def choose_shape(cls, model: ModelSettings, image_size: int, has_gpu: bool) -> None:
        if model.changed(["size"]):
            raise UsageError(f"The name {model.architecture} gives the size. Leave model.size out.")
        own = default_input(model.architecture.removeprefix(TIMM_PREFIX))
        image_size = own["input_size"][-1] if own["fixed_input_size"] else max(SMALLEST_AUTO_SIZE, image_size)
        model.fill(image_size=image_size, size=model.size, backbone_config=model.backbone_config)

    @classmethod
    def config(cls, model: ModelSettings, channels: int, head: dict[str, Any]) -> Any:
        own = default_input(architecture := model.architecture.removeprefix(TIMM_PREFIX))
        arguments = json.loads(model.backbone_config)
        if taken := sorted(arguments.keys() & set(RUN_ARGUMENTS)):
            raise UsageError(f"model.backbone_config cannot hold {taken[0]}, which the run's other settings decide.")
        if own["fixed_input_size"]:
            arguments["img_size"] = model.image_size
        if model.drop_path_rate:
            arguments["drop_path_rate"] = model.drop_path_rate

        from transformers import TimmWrapperConfig

        config = TimmWrapperConfig(architecture=architecture, model_args=arguments, **head or {"id2label": {}})
        config.update({"pretrained_cfg": own, "image_size": model.image_size})
        cls._set_channels(config, channels)
        return config

    @classmethod
    def _set_channels(cls, config: Any, channels: int) -> None:
        config.num_channels = channels
        config.model_args = (config.model_args or {}) | ({} if channels == 3 else {"in_chans": channels})

    @classmethod
    def new_encoder(cls, config: Any) -> Any:
        from .timm_models import TimmEncoder

        return TimmEncoder(config)

    @classmethod
    def new_classifier(cls, config: Any) -> Any:
        from .timm_models import TimmClassifier

        return TimmClassifier(config)

    @classmethod
    def takes_other_sizes(cls, model: ModelSettings) -> bool:
        return not default_input(model.architecture.removeprefix(TIMM_PREFIX))["fixed_input_size"]

    def shape(self) -> tuple[str, dict[str, Any]]:
        config = self.model.config
        arguments = {key: value for key, value in (config.model_args or {}).items() if key not in RUN_ARGUMENTS}
        return TIMM_PREFIX + config.architecture, arguments

    def as_settings(self, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        fixed, defaults = super().as_settings(data)
        return fixed | ({"image_size": self.model.config.image_size} if self._has_one_size else {}), defaults

    @property
    def _has_one_size(self) -> bool:
        return default_input(self.model.config.architecture)["fixed_input_size"]

    def takes_size(self, image_size: int) -> bool:
        return image_size == self.model.config.image_size if self._has_one_size else super().takes_size(image_size)

    def check_image_size(self, image_size: int | None) -> None:
        if image_size is not None and self._has_one_size and not self.takes_size(image_size):
            raise UsageError(f"This model takes only {self.model.config.image_size} px. Leave image_size out.")

    @property
    def width(self) -> int:
        return self.model.timm_model.num_features

    @property
    def stride(self) -> int:
        shape = self._trace.output_shape
        side = shape[1] if len(shape) == 3 else math.isqrt(shape[0] - self.leading_tokens)
        stated = getattr(self.model.timm_model, "feature_info", None)
        return stated[-1]["reduction"] if stated else self.model.config.image_size // side

    @cached_property
    def _trace(self) -> Trace:
        return self.trace()

    @property
    def _has_channels_last(self) -> bool:
        return getattr(self.model.timm_model, "output_fmt", None) == "NHWC"

    @property
    def patch_axes(self) -> tuple[int, ...]:
        return (0,) if len(self._trace.output_shape) == 2 else (0, 1) if self._has_channels_last else (1, 2)

    @property
    def leading_tokens(self) -> int:
        if (stated := getattr(self.model.timm_model, "num_prefix_tokens", None)) is not None:
            return stated
        count, *rest = self._trace.output_shape
        return count - math.isqrt(count) ** 2 if len(rest) == 1 else 0  # those that a square grid leaves over

    @property
    def own_pooling(self) -> str:
        pooling = getattr(self.model.timm_model, "global_pool", "")
        return "pooler" if pooling == "map" else "cls" if self.leading_tokens and pooling == "token" else "mean"

    def pool(self, output: Any, pixel_values: Tensor, pooling: str) -> Tensor:
        if pooling == "pooler":
            return self.model.timm_model.forward_head(output.last_hidden_state, pre_logits=True)
        return super().pool(output, pixel_values, pooling)

    def options(self, pixel_values: Tensor, pooling: str) -> dict[str, Any]:
        if pooling == "last4":
            raise UsageError("The pooling `last4` is not for timm models. Use --pooling mean.")
        return {}

    def intermediate_features(self, pixel_values: Tensor, pooling: str) -> tuple[list[Tensor], Tensor]:
        if not hasattr(network := self.model.timm_model, "forward_intermediates"):
            return [], self.features(pixel_values, pooling)
        states, grids = network.forward_intermediates(channels_last(pixel_values))
        return grids[:-1], self.pool(SimpleNamespace(last_hidden_state=states), pixel_values, pooling)

    def _grid(self, states: Tensor, pixel_values: Tensor) -> Tensor:
        if states.ndim == 4:
            return states if self._has_channels_last else states.permute(0, 2, 3, 1)
        return super()._grid(states[:, self.leading_tokens :], pixel_values)

    def stages(self) -> list[nn.Module]:
        """The groups of weights by which timm decays its learning rate, and then those of its head."""
        weights = dict(self.model.timm_model.named_parameters())
        return [nn.ParameterList(weights[name] for name in group) for group in self._groups]

    @cached_property
    def _groups(self) -> list[list[str]]:
        network = self.model.timm_model
        if not hasattr(network, "group_matcher"):
            raise UsageError(f"timm does not list the stages of {self.model.config.architecture}, so it cannot train.")
        head = [name.removeprefix("timm_model.") for name in self._trace.unreached]
        groups = import_timm().models.group_parameters(network, network.group_matcher()).values()
        return [*filter(None, ([name for name in group if name not in head] for group in groups)), head]

    def head(self, classifier: Any) -> list[nn.Module]:
        return [self.last_layer(classifier)]  # The other layers after the grid may be pretrained.

    def last_layer(self, classifier: Any) -> nn.Module:
        layers = self.model.timm_model.get_classifier()
        return nn.ModuleList(layers) if isinstance(layers, tuple) else layers
