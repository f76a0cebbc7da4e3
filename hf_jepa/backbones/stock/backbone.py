"""What all encoders of other libraries have in common as backbones."""

import copy
import json
from abc import abstractmethod
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForImageClassification

from ...common.batch_norm import share_batch_norms, shared_batch_norms
from ...common.errors import UsageError, first_line
from ...data.settings import DataSettings
from ...data.survey import Survey
from ..backbone import TrainableBackbone, stem_for_bands
from ..settings import VIT_KEYS, ModelSettings

SMALLEST_AUTO_SIZE, LARGEST_CPU_SIZE, USUAL_SIZE = 32, 64, 224


def channels_last(pixel_values: Tensor) -> Tensor:
    """Convolutions are faster in this layout, and each hands it on to the next."""
    return pixel_values.contiguous(memory_format=torch.channels_last)


class Trace(NamedTuple):
    """What a training pass shows of an encoder."""

    unreached: list[str]  # the names of the weights that its grid of features does not depend on
    output_shape: torch.Size  # of one image's `last_hidden_state`


class StockBackbone(TrainableBackbone):
    """An encoder whose whole shape is in `model.backbone_config`. The other `model.*` sizes are read from it."""

    @classmethod
    @abstractmethod
    def choose_shape(cls, model: ModelSettings, image_size: int, has_gpu: bool) -> None:
        """Fill in `image_size`, `size` and `backbone_config`. The argument `image_size` suits the data."""

    @classmethod
    @abstractmethod
    def config(cls, model: ModelSettings, channels: int, head: dict[str, Any]) -> Any:
        """The config of the encoder, or with the values in `head`, that of its classifier."""

    @abstractmethod
    def shape(self) -> tuple[str, dict[str, Any]]:
        """The `model.architecture` and `model.backbone_config` that build an encoder like this one."""

    @classmethod
    def new_encoder(cls, config: Any) -> Any:
        return AutoModel.from_config(config)

    @classmethod
    def new_classifier(cls, config: Any) -> Any:
        return AutoModelForImageClassification.from_config(config)

    @classmethod
    def resolve(cls, model: ModelSettings, data: DataSettings, survey: Survey, has_gpu: bool, cpu_grid: int) -> None:
        name = f"model.architecture {model.architecture}"
        if model.is_video_model(data):
            raise UsageError(f"{name} takes images, and this objective needs a video model. Leave it out.")
        if unused := model.changed(VIT_KEYS):
            raise UsageError(f"model.{unused[0]} is for our vision transformer, and does nothing with {name}.")
        model.fill(**{key: getattr(model, key) for key in VIT_KEYS})
        largest = USUAL_SIZE if has_gpu else LARGEST_CPU_SIZE
        cls.choose_shape(model, max(SMALLEST_AUTO_SIZE, min(survey.short_side, largest)), has_gpu)
        try:
            sketch = cls.sketch(model, len(survey.mean))
            if model.image_size < sketch.stride:
                raise UsageError(f"model.image_size must be at least {sketch.stride}, the stride of {name}.")
            sizes = sketch._sizes()
            sketch.trace()
        except UsageError:
            raise
        except Exception as error:  # Each library has its own ways to refuse a shape.
            raise UsageError(
                f"Cannot build {name} at {model.image_size} px. Try another model.image_size or shape. "
                f"Its library says: {first_line(error)}"
            ) from error
        model.fill(**sizes)
        for key, value in sizes.items():
            if getattr(model, key) != value:
                raise UsageError(f"model.{key} is {getattr(model, key)}, and this {name} has {value}. Leave it out.")

    @classmethod
    def sketch(cls, model: ModelSettings, channels: int = 3) -> Self:
        """Build the encoder with no memory behind its weights."""
        config = cls.config(model, channels, {})
        with torch.device("meta"):
            return cls(cls.new_encoder(config))

    def trace(self) -> Trace:
        """Follow a training pass through a copy that has no memory behind its tensors."""
        config = self.model.config
        with torch.device("meta"), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            twin = self.new_encoder(copy.deepcopy(config)).train()
            pixel_values = torch.zeros(2, config.num_channels, config.image_size, config.image_size)
            states = twin(pixel_values=pixel_values).last_hidden_state
            weights = {name: weight for name, weight in twin.named_parameters() if weight.requires_grad}
            gradients = torch.autograd.grad(states.sum(), list(weights.values()), allow_unused=True)
        return Trace(
            [name for name, gradient in zip(weights, gradients, strict=True) if gradient is None],
            states.shape[1:],
        )

    @classmethod
    def has_depthwise_layers(cls, model: ModelSettings) -> bool:
        layers = cls.sketch(model).model.modules() if model.is_set("backbone_config") else ()
        return any(isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1 for layer in layers)

    @classmethod
    def has_batch_norm(cls, model: ModelSettings) -> bool:
        share_batch_norms(encoder := cls.sketch(model).model)
        return bool(shared_batch_norms(encoder))

    @classmethod
    def build(cls, model: ModelSettings, data: DataSettings) -> Self:
        backbone = cls(cls.new_encoder(cls.config(model, len(data.image_mean), {})))
        share_batch_norms(backbone.model)
        for name in backbone.trace().unreached:
            backbone.model.get_parameter(name).requires_grad_(False)
        return backbone

    @classmethod
    def build_classifier(cls, model: ModelSettings, data: DataSettings, head: dict[str, Any]) -> Any:
        head = dict(head)
        if head.pop("pre_logits"):
            raise UsageError(f"objective.pre_logits cannot go with model.architecture {model.architecture}.")
        bias = head.pop("head_bias")
        classifier = cls.new_classifier(cls.config(model, len(data.image_mean), head))
        share_batch_norms(classifier)
        for weight in cls(classifier.base_model).last_layer(classifier).parameters():
            nn.init.constant_(weight, bias if weight.ndim == 1 else 0.0)
        return classifier

    def with_head(self, head: dict[str, Any]) -> Any:
        config = copy.deepcopy(self.model.config)
        config.update(head)
        classifier = self.new_classifier(config)
        type(self)(classifier.base_model).load_parent(self.model)
        return classifier.eval()

    def as_settings(self, data: DataSettings) -> tuple[dict[str, Any], dict[str, Any]]:
        architecture, values = self.shape()
        return {"architecture": architecture, "backbone_config": json.dumps(values, sort_keys=True)}, self._sizes()

    def _sizes(self) -> dict[str, int]:
        return {"hidden_size": self.width, "patch_size": self.stride, "num_hidden_layers": len(self.blocks())}

    def features(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        return super().features(channels_last(pixel_values), pooling)

    def intermediate_features(self, pixel_values: Tensor, pooling: str) -> tuple[list[Tensor], Tensor]:
        """Return the grids (batch, channels, rows, columns) of all stages but the last, and the pooled features."""
        output = self.model(channels_last(pixel_values), output_hidden_states=True)
        return list(output.hidden_states[:-1]), self.pool(output, pixel_values, pooling)

    def input_size(self, wanted: int | None) -> int:
        return max(wanted or USUAL_SIZE, self.stride)

    def takes_size(self, image_size: int) -> bool:
        return image_size >= self.stride

    @property
    def patch_axes(self) -> tuple[int, ...]:
        return (1, 2)

    def load_parent(self, parent: Any) -> None:
        self.model.load_state_dict(self.model.state_dict() | parent.state_dict())  # A classifier keeps its new head.

    def with_bands(self, bands: int, starts_with_rgb: bool) -> Any:
        config = copy.deepcopy(self.model.config)
        self._set_channels(config, bands)
        twin, rgb = self.new_encoder(config).eval(), self.model.state_dict()
        stem = [name for name, tensor in twin.state_dict().items() if tensor.shape != rgb[name].shape]
        twin.load_state_dict(rgb | {name: stem_for_bands(rgb[name], bands, starts_with_rgb) for name in stem})
        return twin

    @classmethod
    def _set_channels(cls, config: Any, channels: int) -> None:
        config.num_channels = channels

    def describe(self, model: ModelSettings) -> dict[str, str]:
        return {"Encoder": f"{model.architecture}, {super().describe(model)['Encoder']} with a stride of {self.stride}"}
