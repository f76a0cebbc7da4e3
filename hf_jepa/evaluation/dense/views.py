"""Showing a model all of an image, in its own shape. The centre crop of other scores would lose its sides."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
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
from ...data.whole_view import WholeView
from ...models.time_pooling import by_frame, pool_time
from ...pretrained.encoder import Encoder
from ...pretrained.video_encoder import VideoEncoder
from ..evaluator import Subject
from ..features.extraction import load_batches
from ..features.pixels import MEAN, STD

MAX_ENLARGEMENT = 2  # of the images, and of the resolution that a model was trained at
PIXEL_PATCH = 4  # The raw-pixel baseline shrinks each patch to this many pixels a side.
SIZES_LOOKED_AT = 16
MAX_SQUEEZE = 1.2  # If the images differ more from their usual shape, each keeps its own.
LARGEST_BATCH = 16  # since the images travel at their full size too


@dataclass(frozen=True)
class Resolution:
    """The rule for the resolution of dense features."""

    cells: int  # that are wanted along the shorter side
    short_side: int  # of the images
    asked: int | None = None
    aspects: Sequence[float] = (1.0,)  # of some images: their width, to their height
    is_for_a_head: bool = False  # which then takes one shape, if the images are about alike
    keeps_area: bool = False  # whether a long image gets no more patches than a square

    @classmethod
    def of(
        cls, items: Sequence[Item], reader: ImageReader, cells: int, asked: int | None = None, **options: bool
    ) -> "Resolution":
        shapes = []
        for item in items[:: 1 + len(items) // SIZES_LOOKED_AT]:
            with suppress(UnreadableImage):
                shapes.append(reader.read(item).shape[-2:])
        aspects = [width / height for height, width in shapes] or [1.0]
        return cls(cells, statistics.median_low(list(map(min, shapes)) or [0]), asked, aspects, **options)

    def view(self, encode: Callable[[Tensor, str], Tensor], channels: int, own_size: int, config: Any) -> WholeView:
        view = WholeView.find(encode, channels, own_size, partial(self.side, own_size, config))
        if self.keeps_area and not self.asked:
            view = replace(view, max_aspect=1)
        usual = statistics.median_low(self.aspects)
        are_alike = all(1 / MAX_SQUEEZE <= aspect / usual <= MAX_SQUEEZE for aspect in self.aspects)
        return replace(view, shape=view.shape_for(1, usual)) if self.is_for_a_head and are_alike else view

    def side(self, own_size: int, config: Any, stride: int) -> int:
        """An adapted model keeps its parent's position table, so by `config` the two get the same resolution."""
        table_size = size if isinstance(size := getattr(config, "image_size", 0), int) else 0
        largest = MAX_ENLARGEMENT * min(self.short_side, max(own_size, table_size))
        return self.asked or max(own_size, min(self.cells * stride, largest))


@dataclass(frozen=True, eq=False)
class DenseSubject(Subject):
    """A subject whose `encode` takes any images that have been brought to its `view`."""

    view: WholeView = field(kw_only=True)
    batch_size: int = 1

    @classmethod
    def of_encoder(
        cls, encoder: Encoder, name: str, data: DataSettings, view: Resolution | WholeView
    ) -> "DenseSubject":
        """`data` says how the images are read, which may not be how this encoder would read them."""
        resized = replace(encoder, backbone=replace(encoder.backbone, is_resized=True))
        model = encoder.backbone.model
        if isinstance(view, Resolution):
            channels = encoder.prepare.reader.settings.num_channels
            view = view.view(resized.exact(), channels, encoder.image_size, model.config)
        normalize = encoder.pixel_map(data, name).to(model.device)

        def encode(images: Tensor, pooling: str) -> Tensor:
            return resized(normalize(images.to(model.device)), pooling)

        batch_size = min(LARGEST_BATCH, encoder.inputs_at_once(math.prod(view.shape_for(1, 1))))
        return cls(name, encode, view=view, batch_size=batch_size)

    @classmethod
    def of_pixels(cls, view: WholeView) -> "DenseSubject":
        """The raw-pixel baseline, in patches on the grid of `view`."""

        def encode(images: Tensor, pooling: str) -> Tensor:
            rows, columns = (side // view.stride for side in images.shape[-2:])
            small = TF.resize(
                TF.to_dtype(images, torch.float32, scale=True), [PIXEL_PATCH * rows, PIXEL_PATCH * columns]
            )
            return (F.pixel_unshuffle(small, PIXEL_PATCH).movedim(1, -1) - MEAN) / STD

        return cls("pixels", encode, view=view)

    def grids(self, views: Tensor) -> Tensor:
        """The patch features (batch, rows, columns, width) of images that are in its `view`."""
        return self.encode(views, "dense").float()


class DenseClipSubject(DenseSubject):
    """A subject whose `encode` takes clips, and gives the appearance and motion at each place."""

    @classmethod
    def of_video(cls, encoder: VideoEncoder, name: str, view: Resolution | WholeView) -> "DenseClipSubject":
        backbone = replace(encoder.backbone, is_resized=True)
        device = backbone.model.device
        normalize = encoder.normalize.to(device)

        def encode(clips: Tensor, pooling: str) -> Tensor:
            pixel_values = by_frame(normalize, clips.to(device))
            return encoder.run(lambda each: pool_time(backbone.steps(each, pooling), "both"), pixel_values, pooling)

        @torch.no_grad()
        def encode_stills(images: Tensor, pooling: str) -> Tensor:
            return backbone.steps(images[:, None].to(device), pooling)[:, 0]

        if isinstance(view, Resolution):
            view = view.view(encode_stills, 3, encoder.image_size, backbone.model.config)
        return cls(name, encode, view=view)

    def on_pixels(self) -> "DenseClipSubject":
        """The raw-pixel baseline, on the same grid."""
        pixels = DenseSubject.of_pixels(self.view)

        def encode(clips: Tensor, pooling: str) -> Tensor:
            return pool_time(by_frame(lambda frames: pixels.encode(frames, pooling), clips), "both")

        return replace(self, name=pixels.name, encode=encode)


class WholeImages:
    """Reads as `reader` does, but neither cuts a window from an image nor shrinks it. `count` is that of all images."""

    def __init__(self, reader: ImageReader, count: int, workers: int = 0, is_quiet: bool = False) -> None:
        self.workers = workers
        self.settings = reader.settings.model_copy(update={"native_crop": False, "shrink_to": 0})
        kind = TrainedReader if isinstance(reader, TrainedReader) else ImageReader
        self.reader = reader if self.settings.is_video else kind(self.settings)
        self.unreadable, self.count, self.is_quiet = UnreadableFiles(self.settings.max_unreadable), count, is_quiet

    def grids(self, subject: DenseSubject, items: list[Item], title: str) -> Iterator[tuple[Item, Tensor, Tensor]]:
        """Yield the readable `items` with their pixels and their patch features (rows, columns, width)."""
        for read, (images, views) in self._batches(items, [torch.asarray, subject.view], subject.batch_size, title):
            alike = [views] if isinstance(views, Tensor) else [view[None] for view in views]
            grids = (grid for batch in alike for grid in subject.grids(batch))
            yield from zip(read, images, grids, strict=True)

    def _batches(
        self, items: list[Item], preparations: list[Callable], size: int, title: str
    ) -> Iterator[tuple[list[Item], list[Any]]]:
        """Yield the readable `items` with what each of the `preparations` makes of them, and note the others."""
        table = SampleTable.of(item._replace(label=None) for item in items)
        rows = [range(first, min(first + size, len(items))) for first in range(0, len(items), size)]
        loaded = load_batches(table, iter(rows), self.reader, dict(enumerate(preparations)), self.workers)
        bar = progress_bar(
            total=len(items), desc=title, unit=f" {self.settings.noun}", disable=self.is_quiet or not items
        )
        with closing(loaded), bar:
            for own, (_, inputs, failures) in zip(rows, loaded, strict=True):
                self.unreadable.reasons |= failures
                self.unreadable.check(self.count)
                bar.update(len(own))
                if read := [items[row] for row in own if items[row].name not in failures]:
                    yield read, list(inputs.values())
        if items and all(item.name in self.unreadable.reasons for item in items):
            raise self.unreadable.error(f"Too few of the {self.settings.noun} can be read")

    def thumbnails(self, items: list[Item]) -> tuple[SampleTable, np.ndarray]:
        """The readable `items`, without their labels, and the thumbnails that show their near copies."""
        read, pictures = list[Item](), list[np.ndarray]()
        for own, [thumbnails] in self._batches(items, [thumbnail], LARGEST_BATCH, "Looking for copies"):
            read += (item._replace(label=None) for item in own)
            pictures += (picture.numpy() for picture in thumbnails)
        return SampleTable.of(read), np.array(pictures)
