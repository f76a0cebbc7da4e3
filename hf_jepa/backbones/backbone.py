"""The interface that evaluators and objectives use for an encoder of any architecture."""

import inspect
import math
from abc import ABC, abstractmethod
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..common.errors import UsageError
from ..data.settings import DataSettings
from ..data.survey import Survey
from ..models.time_pooling import by_frame
from .settings import ModelSettings

JOINED_LAYERS = 4  # the number of layers that the pooling `last4` concatenates
NO_CLASS_TOKEN = "This model has no class token. Use --pooling mean."


@dataclass(frozen=True, eq=False)
class Backbone:
    """Wraps an encoder to extract features. This base class works for the stock vision models of transformers.

    It is no `nn.Module`, so wrapping a model changes none of the names in a checkpoint.
    """

    model: Any
    is_resized: bool = False  # whether its input has another resolution than it was trained at
    _found: dict[str, nn.Module] = field(default_factory=dict, init=False, repr=False)

    is_video: ClassVar[bool] = False

    @property
    def own_pooling(self) -> str:
        """The pooling that gives the vector which the model's makers trained to stand for a whole image."""
        return "mean" if getattr(getattr(self.model, "embeddings", None), "cls_token", None) is None else "cls"

    def features(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        """Return pooled features (batch, width), or for the pooling `dense` a grid (batch, rows, columns, width).

        Poolings that are joined, as in "cls+dense", share one pass, and give their vectors as (batch, count, width).
        """
        output = self.model(pixel_values=pixel_values, **self.options(pixel_values, pooling))
        return side_by_side([self.pool(output, pixel_values, name) for name in pooling.split("+")])

    def steps(self, clips: Tensor, pooling: str = "mean") -> Tensor:
        """Return the `features` of `clips` at each moment, as (batch, steps, ...). An image model reads every frame."""
        return by_frame(lambda frames: self.features(frames, pooling), clips)

    def pool(self, output: Any, pixel_values: Tensor, pooling: str) -> Tensor:
        """Take the features of one pooling from the model's `output` for `pixel_values`."""
        states = output.last_hidden_state
        grid = self._grid(states, pixel_values)
        if pooling == "pooler":
            if self.own_pooling != "pooler":
                raise UsageError("The pooling `pooler` is for CLIP and SigLIP. Use --pooling cls or mean.")
            return output.pooler_output
        if pooling == "cls":
            if states[0].numel() == grid[0].numel():
                raise UsageError(NO_CLASS_TOKEN)
            return states[:, 0]
        if pooling == "last4":
            # The last of them is `last_hidden_state`, and the others are normalised like it.
            norm = self._final_norm(pixel_values)
            earlier = output.hidden_states[1:][-JOINED_LAYERS:-1]
            layers = [norm(layer) if layer.shape == states.shape else layer for layer in earlier]
            return torch.cat([self._grid(layer, pixel_values).mean((1, 2)) for layer in (*layers, states)], dim=1)
        return grid if pooling == "dense" else grid.mean((1, 2))

    def takes_size(self, image_size: int) -> bool:
        """Whether the model is known to work at this resolution."""
        patch = getattr(self.model.config, "patch_size", None)
        return isinstance(patch, int) and patch < image_size and image_size % patch == 0

    def check_image_size(self, image_size: int | None) -> None:
        patch = getattr(self.model.config, "patch_size", 1)
        if image_size is not None and isinstance(patch, int) and (image_size < patch or image_size % patch):
            raise UsageError(f"image_size {image_size} must be a multiple of the model's patch size, {patch}.")

    def options(self, pixel_values: Tensor, pooling: str) -> dict[str, Any]:
        """The arguments of the model's `forward`, besides the pixels."""
        options = {"output_hidden_states": pooling == "last4"}
        if self.is_resized and "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            options["interpolate_pos_encoding"] = True
        return options

    def _final_norm(self, pixel_values: Tensor) -> nn.Module:
        """The norm whose output is `last_hidden_state`, if any. Its name varies, so a pass is watched."""
        if "norm" not in self._found:
            outputs: dict[nn.Module, Tensor] = {}
            with ExitStack() as hooks:
                for module in self.model.modules():
                    if "Norm" in type(module).__name__:
                        hooks.enter_context(
                            module.register_forward_hook(lambda norm, _, out: outputs.update({norm: out}))
                        )
                states = self.model(
                    pixel_values=pixel_values[:1], **self.options(pixel_values[:1], "mean")
                ).last_hidden_state
            # That of a last block has been applied to its output already, as the other blocks' have.
            in_blocks = {
                inner for each in self.model.modules() if isinstance(each, nn.ModuleList) for inner in each.modules()
            }
            final = (norm for norm, out in outputs.items() if out is states and norm not in in_blocks)
            self._found["norm"] = next(final, nn.Identity())
        return self._found["norm"]

    def _grid(self, states: Tensor, pixel_values: Tensor) -> Tensor:
        """Arrange the patch features as (batch, rows, columns, width), without class and register tokens."""
        if states.ndim == 4:  # a convolutional network
            return states.permute(0, 2, 3, 1)
        if (patch := getattr(self.model.config, "patch_size", None)) is None:
            side = math.isqrt(states.shape[1])
            return states[:, -side * side :].unflatten(1, (side, side))
        rows, columns = (side // (patch if isinstance(patch, int) else patch[0]) for side in pixel_values.shape[-2:])
        while rows * columns > states.shape[1] and rows > 1:  # a hierarchy that merges patches, such as Swin
            rows, columns = (rows + 1) // 2, (columns + 1) // 2
        return states[:, -rows * columns :].unflatten(1, (rows, columns))


def side_by_side(poolings: list[Tensor]) -> Tensor:
    """Join the features of several poolings as (batch, count, width). Those of one are left as they are."""
    if len(poolings) == 1:
        return poolings[0]
    return torch.cat([part.reshape(len(part), -1, part.shape[-1]) for part in poolings], dim=1)


class MaskedAutoencoder(Backbone):
    """Wraps the stock ViT-MAE, and turns off the masking and shuffling that it does even in eval mode."""

    def options(self, pixel_values: Tensor, pooling: str) -> dict[str, Any]:
        self.model.config.mask_ratio = 0.0
        cells = pixel_values[0, 0].numel() // self.model.config.patch_size**2
        order = torch.arange(cells, device=pixel_values.device).expand(len(pixel_values), -1)
        return super().options(pixel_values, pooling) | {"noise": order}


class VisionTower(Backbone):
    """Wraps the vision half of a stock CLIP or SigLIP, whose text half was trained against its `pooler_output`."""

    own_pooling = "pooler"


class Output(NamedTuple):
    """The result of a training forward pass through a backbone or its classifier."""

    values: Tensor  # pooled features (batch, width), or logits (batch, classes)
    metrics: dict[str, Tensor] = {}  # scalars that the network reports about itself, for the log


class TrainableBackbone(Backbone, ABC):
    """A family of encoders that a run can build and train. `model.architecture` names one."""

    can_drop_tokens: ClassVar[bool] = False
    can_whiten: ClassVar[bool] = False  # whether it ends in a norm, into which whitening or centring can be folded

    @classmethod
    @abstractmethod
    def resolve(cls, model: ModelSettings, data: DataSettings, survey: Survey, has_gpu: bool, cpu_grid: int) -> None:
        """Choose the "auto" values of `model`, and refuse those that cannot work.

        Later rules read `image_size`, `patch_size` (the stride), `hidden_size` (the width) and `num_hidden_layers`.
        `cpu_grid` is the number of cells along a side that the objective would like on a CPU.
        """

    @classmethod
    def has_batch_norm(cls, model: ModelSettings) -> bool:
        """Whether an image's features in training depend on the others in its batch."""
        return False

    @classmethod
    def has_depthwise_layers(cls, model: ModelSettings) -> bool:
        """Whether it has convolutions of single channels, which a CPU trains at half the speed in bf16."""
        return False

    @classmethod
    def takes_other_sizes(cls, model: ModelSettings) -> bool:
        """Whether the encoder also takes images of another size than `model.image_size`."""
        return True

    @classmethod
    @abstractmethod
    def build(cls, model: ModelSettings, data: DataSettings) -> Self:
        """Build an encoder with random weights."""

    @classmethod
    @abstractmethod
    def build_classifier(cls, model: ModelSettings, data: DataSettings, head: dict[str, Any]) -> Any:
        """Build a classifier whose `base_model` is this kind of encoder. `head` has extra values for its config."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of channels in a feature."""

    @property
    @abstractmethod
    def stride(self) -> int:
        """The distance between neighbouring cells of the feature grid, in pixels. For a ViT, the patch size."""

    @abstractmethod
    def stages(self) -> list[nn.Module]:
        """Return the encoder's parts in the order in which they run: the stem, each block, and what follows them."""

    @abstractmethod
    def as_settings(self, data: DataSettings) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the required and the default `model.*` values for a run on `data` that starts from this encoder."""

    def input_size(self, wanted: int | None) -> int:
        """The resolution at which to use this encoder as a parent. `wanted` is the one that its processor gives."""
        return (
            wanted
            if wanted and wanted % self.stride == 0
            else self.model.config.image_size // self.stride * self.stride
        )

    def frozen_stages(self, model: ModelSettings) -> list[nn.Module]:
        """The stages below `model.trainable_layers`. The stem is among them only for images of three channels.

        With other bands it has new weights, which must learn.
        """
        if model.trainable_layers == "all":
            return []
        blocks = self.blocks()
        trained = model.trainable_layers * len(blocks) // model.num_hidden_layers
        return self.stages()[: self.model.config.num_channels == 3] + blocks[: len(blocks) - trained]

    def blocks(self) -> list[nn.Module]:
        """The stages between the stem and what follows the last block."""
        return self.stages()[1:-1]

    def encode(self, pixel_values: Tensor, keep: Tensor | None = None) -> Output:
        """Compute pooled features for training. With `can_drop_tokens`, `keep` (batch, kept) lists the cells to use.

        `pixel_values` may then hold just those, as (batch, kept, channels, stride, stride).
        DDP waits for every trained parameter, so one that this does not reach, such as a pooler's, must be frozen.
        """
        return Output(self.features(pixel_values))

    def classify(self, classifier: Any, pixel_values: Tensor) -> Output:
        """Compute the training logits of a classifier that is built on this encoder."""
        return Output(classifier(pixel_values).logits)

    def head(self, classifier: Any) -> list[nn.Module]:
        """The parts that a classifier adds to this encoder."""
        return [part for part in classifier.children() if part is not self.model]

    def last_layer(self, classifier: Any) -> nn.Module:
        """The layer that gives the logits of a classifier on this encoder."""
        return classifier.classifier

    def with_head(self, head: dict[str, Any]) -> Any:
        """Build an image classifier on a copy of this encoder. `head` has extra values for its config."""
        raise UsageError("This model cannot be saved as a classifier.")

    def load_parent(self, parent: Any) -> None:
        """Take the weights of the encoder `parent`, which may have been trained at another resolution."""
        self.model.load_state_dict(parent.state_dict())

    def with_bands(self, bands: int, starts_with_rgb: bool) -> Any:
        """Copy an RGB encoder for images of `bands` channels. At first it sees only their RGB, or else their mean."""
        raise UsageError(f"This model takes RGB images, and these have {bands} channels. Choose three: --data.bands.")

    def first_blocks(self, count: int) -> Any:
        """Copy the encoder, with only the first `count` of its blocks."""
        raise UsageError("A ResNet, ConvNeXt or timm model cannot be cut. Leave model.num_hidden_layers out.")

    def at_size(self, image_size: int) -> Any:
        """The encoder, or a copy of it, as it must be saved for a class that takes only one resolution."""
        return self.model

    @property
    def leading_tokens(self) -> int:
        """The number of tokens that come before the patches in the `last_hidden_state` of its export."""
        return 0

    @property
    def patch_axes(self) -> tuple[int, ...]:
        """The axes of one image's `last_hidden_state` along which its patches lie."""
        return (0,)

    def output_biases(self) -> list[nn.Parameter]:
        """The parameters that only add a constant to every feature."""
        return []

    def end_layers(self) -> dict[str, nn.Module]:
        """The first and the last trained block, whose gradient norms are logged."""
        blocks = [block for block in self.blocks() if any(weight.requires_grad for weight in block.parameters())]
        return {"first_layer": blocks[0], "last_layer": blocks[-1]} if blocks else {}

    def validation_metrics(self, outputs: Any) -> dict[str, float]:
        """Compute the encoder's own metrics on held-out samples. `outputs` is `HeldOut.outputs`."""
        return {}

    def describe(self, model: ModelSettings) -> dict[str, str]:
        """Return the encoder's rows of the printed plan, by their titles."""
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        shape = f"{self.width} wide, {model.num_hidden_layers} deep, {parameters:,} parameters"
        return {"Encoder": f"{shape}; {model.image_size} px"}


def stem_for_bands(rgb: Tensor, bands: int, starts_with_rgb: bool) -> Tensor:
    """Widen a first layer's weight (width, 3, side, side), so that it sees the first three `bands`, or their mean."""
    grey = rgb.sum(dim=1, keepdim=True).expand(-1, bands, -1, -1) / bands
    return (F.pad(rgb, (0, 0, 0, 0, 0, bands - 3)) if starts_with_rgb else grey).detach().contiguous()
