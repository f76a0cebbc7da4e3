"""Showing a model all of an image, in its own shape. The centre crop of other scores would lose its sides."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ...common.console import progress_bar
from ...data.copies import thumbnail
from ...data.formats import UnreadableFiles, UnreadableImage
from ...data.reading import ImageReader, TrainedReader
from ...data.settings import DataSettings
from ...data.table import Item, SampleTable
from ...models.time_pooling import by_frame, pool_time
from ...pretrained.encoder import Encoder, checked
from ...pretrained.video_encoder import VideoEncoder
from ..evaluator import Subject
from ..features.pixels import MEAN, STD

MAX_ENLARGEMENT = 2  # of the images, and of the resolution that a model was trained at
MAX_ASPECT = 4  # A longer image gets no more patches than one of this shape.
PIXEL_PATCH = 4  # The raw-pixel baseline shrinks each patch to this many pixels a side.
SIZES_LOOKED_AT = 16


@dataclass(frozen=True)
class WholeView:
    """Resizes an image to whole patches."""

    side: int  # the shorter one, in pixels
    stride: int
    shape: tuple[int, int] | None = None  # the height and width of every image, unless each keeps its proportions

    @classmethod
    def find(
        cls, encode: Callable[[Tensor, str], Tensor], channels: int, own_size: int, side_for: Callable[[int], int]
    ) -> "WholeView":
        """Try which shapes a model takes, as few say so. `side_for` gives the wanted side from the model's stride."""

        def grid(height: int, width: int) -> tuple[int, ...]:
            return tuple(encode(torch.zeros(1, channels, height, width), "dense").shape[1:3])

        stride = round(own_size / grid(own_size, own_size)[0])
        cells = max(1, round(side_for(stride) / stride))
        for columns in (cells + 1, cells):
            with suppress(ValueError, RuntimeError, AssertionError):
                if grid(cells * stride, columns * stride) == (cells, columns):
                    return cls(cells * stride, stride, (cells * stride,) * 2 if columns == cells else None)
        return cls(own_size, stride, (own_size, own_size))

    def __call__(self, image: Tensor) -> Tensor:
        return TF.resize(image, list(self.shape_for(*image.shape[-2:])), TF.InterpolationMode.BICUBIC)

    def shape_for(self, height: float, width: float) -> tuple[int, int]:
        scale = self.side / max(min(height, width), math.sqrt(height * width / MAX_ASPECT))
        longest = MAX_ASPECT**2 * self.side
        rows, columns = (max(1, round(min(scale * side, longest) / self.stride)) for side in (height, width))
        return self.shape or (rows * self.stride, columns * self.stride)


@dataclass(frozen=True)
class Resolution:
    """The rule for the resolution of dense features."""

    cells: int  # that are wanted along the shorter side
    short_side: int  # of the images
    asked: int | None = None
    aspect: float = 1.0  # the images' usual width, to their height
    is_fixed: bool = False  # whether all images are squeezed to that shape

    @classmethod
    def of(cls, items: Sequence[Item], reader: ImageReader, cells: int, asked: int | None = None) -> "Resolution":
        shapes = []
        for item in items[:: 1 + len(items) // SIZES_LOOKED_AT]:
            with suppress(UnreadableImage):
                shapes.append(reader.read(item).shape[-2:])
        aspect = statistics.median_low([width / height for height, width in shapes] or [1.0])
        return cls(cells, statistics.median_low(list(map(min, shapes)) or [0]), asked, aspect)

    def fixed(self, keeps_area: bool = False) -> "Resolution":
        """One shape for all images, as a saved head needs. If it `keeps_area`, that has the patches of a square."""
        elongation = min(max(self.aspect, 1 / self.aspect), MAX_ASPECT) if keeps_area else 1
        return replace(self, cells=round(self.cells / math.sqrt(elongation)), is_fixed=True)

    def view(self, encode: Callable[[Tensor, str], Tensor], channels: int, own_size: int, config: Any) -> WholeView:
        view = WholeView.find(encode, channels, own_size, partial(self.side, own_size, config))
        return replace(view, shape=view.shape_for(1, self.aspect)) if self.is_fixed else view

    def side(self, own_size: int, config: Any, stride: int) -> int:
        """An adapted model keeps its parent's position table, so by `config` the two get the same resolution."""
        table_size = size if isinstance(size := getattr(config, "image_size", 0), int) else 0
        largest = MAX_ENLARGEMENT * min(self.short_side, max(own_size, table_size))
        return self.asked or max(own_size, min(self.cells * stride, largest))


@dataclass(frozen=True, eq=False)
class DenseSubject(Subject):
    """A subject whose `encode` takes any image that its `prepare` has brought to `view`."""

    view: WholeView = field(kw_only=True)

    @classmethod
    def of_encoder(
        cls, encoder: Encoder, name: str, data: DataSettings, view: Resolution | WholeView
    ) -> "DenseSubject":
        """`data` says how the images are read, which may not be how this encoder would read them."""
        resized = replace(encoder, backbone=replace(encoder.backbone, is_resized=True))
        if isinstance(view, Resolution):
            channels = encoder.prepare.reader.settings.num_channels
            view = view.view(resized, channels, encoder.image_size, encoder.backbone.model.config)
        normalize = encoder.pixel_map(data, name)
        return cls(name, resized, prepare=lambda image: normalize(view(image)[None])[0], view=view)

    @classmethod
    def of_pixels(cls, view: WholeView) -> "DenseSubject":
        """The raw-pixel baseline, in patches on the grid of `view`."""

        def encode(images: Tensor, pooling: str) -> Tensor:
            rows, columns = (side // view.stride for side in images.shape[-2:])
            small = TF.resize(
                TF.to_dtype(images, torch.float32, scale=True), [PIXEL_PATCH * rows, PIXEL_PATCH * columns]
            )
            return (F.pixel_unshuffle(small, PIXEL_PATCH).movedim(1, -1) - MEAN) / STD

        return cls("pixels", encode, prepare=view, view=view)

    def grid(self, image: Tensor) -> Tensor:
        """The patch features (rows, columns, width) of one decoded image."""
        return self.encode(self.prepare(image)[None], "dense")[0].float()


class DenseClipSubject(DenseSubject):
    """A subject whose `encode` takes clips, and gives each place's features at each moment."""

    @classmethod
    def of_video(cls, encoder: VideoEncoder, name: str, view: Resolution | WholeView) -> "DenseClipSubject":
        backbone = replace(encoder.backbone, is_resized=True)
        device = backbone.model.device

        @torch.no_grad()
        def encode(clips: Tensor, pooling: str) -> Tensor:
            return checked(backbone.steps(clips.to(device), pooling), clips)

        def encode_stills(images: Tensor, pooling: str) -> Tensor:
            return encode(images[:, None], pooling)[:, 0]

        if isinstance(view, Resolution):
            view = view.view(encode_stills, 3, encoder.image_size, backbone.model.config)
        normalize = encoder.normalize.to(device)
        return cls(name, encode, prepare=lambda clip: normalize(view(clip).to(device)), view=view)

    def on_pixels(self) -> "DenseClipSubject":
        """The raw-pixel baseline, on the same grid."""
        pixels = DenseSubject.of_pixels(self.view)

        def encode(clips: Tensor, pooling: str) -> Tensor:
            return by_frame(lambda frames: pixels.encode(frames, pooling), clips)

        return replace(self, name=pixels.name, encode=encode, prepare=self.view)

    def grid(self, image: Tensor) -> Tensor:
        """The appearance and motion (rows, columns, width) at each place in one decoded clip."""
        return pool_time(self.encode(self.prepare(image)[None], "dense"), "both")[0]


class WholeImages:
    """Reads as `reader` does, but neither cuts a window from an image nor shrinks it. `count` is that of all images."""

    def __init__(self, reader: ImageReader, count: int, is_quiet: bool = False) -> None:
        self.settings = reader.settings.model_copy(update={"native_crop": False, "shrink_to": 0})
        kind = TrainedReader if isinstance(reader, TrainedReader) else ImageReader
        self.reader = reader if self.settings.is_video else kind(self.settings)
        self.unreadable, self.count, self.is_quiet = UnreadableFiles(self.settings.max_unreadable), count, is_quiet

    def __call__(self, items: list[Item], title: str) -> Iterator[tuple[Item, Tensor]]:
        """Yield the readable `items` with their pixels, and note the others."""
        for item in progress_bar(items, desc=title, unit=f" {self.settings.noun}", disable=self.is_quiet or not items):
            try:
                image = self.reader.read(item)
            except UnreadableImage as error:
                self.unreadable.reasons[item.name] = str(error)
                self.unreadable.check(self.count)
            else:
                yield item, image
        if items and all(item.name in self.unreadable.reasons for item in items):
            raise self.unreadable.error(f"Too few of the {self.settings.noun} can be read")

    def thumbnails(self, items: list[Item]) -> tuple[SampleTable, np.ndarray]:
        """The readable `items`, without their labels, and the thumbnails that show their near copies."""
        read = [(item._replace(label=None), thumbnail(image)) for item, image in self(items, "Looking for copies")]
        return SampleTable.of(item for item, _ in read), np.array([picture.numpy() for _, picture in read])
