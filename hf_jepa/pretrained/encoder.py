"""A saved vision encoder, from hf_jepa or elsewhere, together with its image preprocessing."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.image_utils import SizeDict

from ..backbones.backbone import Backbone
from ..common.errors import UsageError, first_line
from ..common.precision import Precision
from ..data.reading import ImageReader, TrainedReader
from ..data.resizing import Resizing
from ..data.settings import DataSettings
from ..data.transforms import Normalize, evaluation_view, without_far_ends
from ..models.time_pooling import by_frame, pool_time

LARGEST_BATCH, USUAL_PATCH = 64, 16
TOKENS_AT_ONCE, GPU_TOKENS_AT_ONCE = 4096, 16_384  # A CPU's caches hold no more.
LARGEST_USUAL_INPUT = 1e4  # once normalised
READING_KEYS = ("num_channels", "bands", "high_precision", "intensity_window")


@dataclass(frozen=True)
class Preprocessor:
    """Turns a decoded image into a model's input. It holds no model, because loader workers get a copy of it."""

    reader: ImageReader
    processor: Any = None  # None for our exports, whose pixels a stock processor may not be able to read
    crop_side: int = 0  # of the central square that the processor keeps; 0 if it keeps the whole image

    @cached_property
    def _normalize(self) -> Normalize:
        return Normalize(self.reader.settings.image_mean, self.reader.settings.image_std)

    def view(self, image: Tensor) -> Tensor:
        """The image resized and cropped, but not yet normalised."""
        if self.processor is None:
            return evaluation_view(image, self.reader.image_size, self.reader.settings.resizing)
        options = {"do_rescale": False, "do_normalize": False}
        return self._process(image, **options)

    def __call__(self, image: Tensor) -> Tensor:
        if self.processor is None:
            return self._normalize(self.view(image))
        return self._process(image)

    @property
    def resizing(self) -> Resizing:
        return Resizing.of(self.processor.to_dict()) if self.processor else self.reader.settings.resizing

    def as_settings(self) -> DataSettings:
        """The settings under which an export would get the same pixels."""
        settings = self.reader.settings.model_copy()
        if self.processor:
            normalizes = getattr(self.processor, "do_normalize", True)
            settings.image_mean, settings.image_std = (
                np.resize(getattr(self.processor, key, plain) if normalizes else plain, 3).tolist()
                for key, plain in (("image_mean", 0.0), ("image_std", 1.0))
            )
            settings.resize_like(self.resizing)
        return settings

    def for_images_of(self, data: DataSettings, model_name: str) -> Callable[[Tensor], Tensor]:
        """Return the preprocessing for images as `data` reads them: this one, if they are of the kind that it takes."""
        return (
            self if self.reader.settings.is_video or self._takes(data, model_name) else partial(self._view_as_rgb, data)
        )

    def _takes(self, data: DataSettings, model_name: str) -> bool:
        own = self.reader.settings
        if all(getattr(own, key) == getattr(data, key) for key in READING_KEYS):
            return True
        if not own.is_plain_rgb:
            raise UsageError(f"{model_name} reads other bands or values than this model does.")
        return data.num_channels == 3 and not data.high_precision

    def _view_as_rgb(self, data: DataSettings, image: Tensor) -> Tensor:
        return self.view(_as_rgb(data, image))

    def _process(self, image: Tensor, **options: bool) -> Tensor:
        image = without_far_ends(image, self.crop_side)
        processed = self.processor(image, return_tensors="pt", input_data_format="channels_first", **options)
        return processed["pixel_values"][0]


class PixelMap(nn.Module):
    """Turns images (batch, channels, rows, columns), as `data` reads them, into a model's `pixel_values`.

    Processors scale, shift and reorder channels under many names, so the map is found by trying plain colours.
    """

    origin: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, prepare: Callable[[Tensor], Tensor], data: DataSettings, image_size: int) -> None:
        super().__init__()
        origin, steps = torch.zeros(data.num_channels), torch.full([data.num_channels], 255.0)
        if data.high_precision:
            origin, steps = torch.tensor(data.image_mean), torch.tensor(data.image_std)
        colours = torch.cat([origin[None], origin + steps.diag()]).to(pixel_dtype(data))
        images = (colour.view(-1, 1, 1).repeat(1, image_size, image_size) for colour in colours)
        mapped = torch.stack([prepare(image)[:, image_size // 2, image_size // 2] for image in images])
        self.register_buffer("origin", origin.view(-1, 1, 1), persistent=False)
        self.register_buffer("weight", ((mapped[1:] - mapped[0]).T / steps)[..., None, None], persistent=False)
        self.register_buffer("bias", mapped[0], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return F.conv2d(images.float() - self.origin, self.weight, self.bias)


@dataclass(frozen=True)
class Encoder:
    """A frozen backbone and its preprocessing. Calling it gives the features of a prepared batch."""

    backbone: Backbone
    prepare: Preprocessor
    dual: Any = None  # the dual encoder whose vision tower the backbone is, if any
    precision: Precision = field(default_factory=Precision)

    @classmethod
    def of_our_export(
        cls, backbone: Backbone, dual: Any, processor: Any, settings: DataSettings, image_size: int | None
    ) -> "Encoder":
        """Wrap an hf_jepa export, so that images are read and normalised as they were in its training."""
        window = settings.intensity_window or getattr(processor, "intensity_window", None)
        recorded = {
            "num_channels": len(processor.image_mean),
            "high_precision": getattr(processor, "high_precision", False),
            "intensity_window": window and tuple(window),
            "bands": settings.bands or getattr(processor, "bands", []),
            "native_crop": not processor.do_resize,
            "image_mean": list(processor.image_mean),
            "image_std": list(processor.image_std),
        }
        reader = TrainedReader(settings.model_copy(update=recorded), image_size or processor.crop_size["height"])
        reader.settings.resize_like(Resizing.of(processor.to_dict()))
        return cls(backbone, Preprocessor(reader), dual)

    @classmethod
    def of_stock_model(
        cls, name: str, backbone: Backbone, processor: Any, settings: DataSettings, image_size: int | None
    ) -> "Encoder":
        """Wrap a third-party model, so that images are read as 8-bit RGB and go through its own processor."""
        reader = ImageReader(settings.model_copy(update={"num_channels": 3, "high_precision": False}))
        encoder = cls(backbone, Preprocessor(reader, processor))
        try:
            if image_size is not None:
                _resize_to(processor, image_size)
            wide, tall = (encoder.prepare(torch.zeros(3, *shape, dtype=torch.uint8)) for shape in ((64, 96), (96, 64)))
            if wide.shape != tall.shape:  # Images of different shapes cannot share a batch.
                side = min(wide.shape[1:])
                processor.do_center_crop, processor.crop_size = True, SizeDict(height=side, width=side)
            encoder = cls(backbone, Preprocessor(reader, processor, _crop_side(encoder.prepare)))
            encoder(encoder.prepare(torch.zeros(3, 64, 96, dtype=torch.uint8))[None])
        except Exception as error:  # Fail now, and not when half of the data has been read.
            raise UsageError(f"Cannot use {name} as an image encoder: {first_line(error)}") from error
        return encoder

    def pixel_map(self, data: DataSettings, model_name: str) -> nn.Module:
        """What `prepare` does to the values of images that are read by `data`, without its resizing and cropping."""
        return PixelMap(self.prepare.for_images_of(data, model_name), data, self.image_size)

    def exact(self) -> Self:
        """The same in fp32, for made-up inputs, by which its precision must not be judged."""
        return replace(self, precision=Precision())

    def untrained(self) -> "Encoder":
        """Return a copy with random weights, for use as a baseline."""
        twin = untrained_copy(self.dual or self.backbone.model)
        backbone = replace(self.backbone, model=twin.base_model if self.dual else twin)
        return replace(self, backbone=backbone, dual=self.dual and twin, precision=replace(self.precision))

    @property
    def batch_size(self) -> int:
        """The batch size to use unless the user gives one."""
        return min(LARGEST_BATCH, self.inputs_at_once(self.image_size**2))

    def inputs_at_once(self, pixels: int) -> int:
        """How many images or clips of so many `pixels` make a good batch for its device."""
        model = self.backbone.model
        patch = patch if isinstance(patch := getattr(model.config, "patch_size", None), int) else USUAL_PATCH
        tokens = TOKENS_AT_ONCE if model.device.type == "cpu" else GPU_TOKENS_AT_ONCE
        return max(1, tokens * patch**2 // pixels)

    @property
    def image_size(self) -> int:
        reader = self.prepare.reader
        return reader.image_size or self.prepare(torch.zeros(3, 64, 64, dtype=torch.uint8)).shape[-1]

    @torch.no_grad()
    def __call__(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        """Encode to (batch, width); `dense` gives (batch, rows, columns, width), `tokens` (batch, cells, width)."""
        if pooling == "tokens":
            return self(pixel_values, "dense").flatten(1, 2)
        return self.run(lambda inputs: features_of(self.dual, self.backbone, inputs, pooling), pixel_values, pooling)

    @torch.no_grad()
    def run(self, function: Callable[[Tensor], Tensor], pixel_values: Tensor, kind: str) -> Tensor:
        """Apply a `function` of its model, on its device and in its precision. Raise if the result is not finite."""
        features = self.precision.run(function, pixel_values.to(self.backbone.model.device), kind)
        if not features.isfinite().all():
            raise UsageError(f"The model's features are not finite. {_why_not_finite(pixel_values)}")
        return features


def features_of(
    dual: Any, backbone: Backbone, pixel_values: Tensor, pooling: str, time_pooling: str = "mean"
) -> Tensor:
    """The features of images or clips. The pooling `aligned` gives the dual encoder's normalised embeddings.

    Those of clips are pooled over time, unless the pooling has `dense` in it.
    """
    are_clips = pixel_values.ndim == 5
    if pooling == "aligned" and are_clips and not dual.config.is_video:
        return F.normalize(by_frame(dual.embed_pixels, pixel_values).mean(dim=1))
    if pooling == "aligned":
        return dual.embed_pixels(pixel_values)
    if not are_clips:
        return backbone.features(pixel_values, pooling)
    steps = backbone.steps(pixel_values, pooling)
    return steps if "dense" in pooling else pool_time(steps, time_pooling)


def untrained_copy(model: Any) -> Any:
    """A model of the same class and config, with seeded random weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return type(model)(copy.deepcopy(model.config)).to(model.device).eval()


def _as_rgb(data: DataSettings, image: Tensor) -> Tensor:
    """Show an RGB model the standardised bands that a parent starts with: red, green and blue, or else grey."""
    bands = Normalize(data.image_mean, data.image_std)(image)
    return bands[:3] if data.starts_with_rgb else bands.mean(dim=0).expand(3, -1, -1)


def _why_not_finite(pixel_values: Tensor) -> str:
    if (largest := float(pixel_values.abs().max())) < LARGEST_USUAL_INPUT:
        return "Its weights are damaged, or its training diverged."
    return f"An image has values of up to {largest:.3g} once normalised. If those stand for no data, make them NaN."


def _crop_side(prepare: Preprocessor) -> int:
    """The side of the central square that a processor resizes and keeps, or 0. It is tried, as their settings vary."""
    blank = torch.zeros(3, 64, 64 * 6, dtype=torch.uint8)
    with_white_ends = F.pad(blank[..., 64:-64], (64, 64), value=255)
    kept = prepare(blank)
    is_resized = getattr(prepare.processor, "do_resize", True)
    return kept.shape[-1] if is_resized and torch.equal(kept, prepare(with_white_ends)) else 0


def _resize_to(processor: Any, image_size: int) -> None:
    """Set a processor's output size to `image_size`, keeping the ratio of its resize to its crop."""
    size, crop = dict(processor.size), dict(processor.crop_size or {}) if processor.do_center_crop else {}
    before = crop.get("height") or size.get("height") or size["shortest_edge"]
    processor.size = SizeDict(**{key: round(side * image_size / before) for key, side in size.items()})
    if crop:
        processor.crop_size = SizeDict(height=image_size, width=image_size)


def pixel_dtype(data: DataSettings) -> torch.dtype:
    return torch.float32 if data.high_precision else torch.uint8
