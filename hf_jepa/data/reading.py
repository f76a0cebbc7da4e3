"""Reading a stored image as a tensor, in the same way for training and evaluation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ..common.errors import UsageError, first_line
from .arrays import OtherScale, check_from_0_to_1, check_like_training, has_own_range, scaled
from .decoding import decode, is_file
from .formats import UnreadableImage
from .settings import DataSettings
from .table import Item
from .transforms import evaluation_view

CENTRE = (0.5, 0.5)


@dataclass(frozen=True)
class ImageReader:
    settings: DataSettings
    image_size: int = 0  # needed only for `native_crop` and `read_view`

    @property
    def reads_a_part(self) -> bool:
        """Whether `read` returns only a part of the sample, which its `where` argument places."""
        return self.settings.native_crop

    def describe_cache(self) -> str:
        """Describe the cache for the run's printed plan. The text is empty if there is no cache."""
        return ""

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        """Read an image (channels, height, width): uint8, or float32 with `high_precision`. Raises `UnreadableImage`.

        `where` places the window of `native_crop`, from 0 to 1 down and across.
        """
        with as_unreadable():
            stored = item.fetch()
        try:
            return self._read(stored, where)
        except OtherScale as error:
            if is_file(stored):
                raise
            # One transform made all of the data set, so its other images are wrong too, even where that does not show.
            raise UsageError(f"Image {item.name} of the data set cannot be used: {error}.") from error

    def read_view(self, item: Item) -> Tensor:
        return self.view_of(self.read(item))

    def view_of(self, image: Tensor) -> Tensor:
        """The centre crop used for evaluation. It is a copy, so that the whole image can be freed."""
        return evaluation_view(image, self.image_size, self.settings.resizing).clone()

    def stored_pixels(self, item: Item, least_side: int = 0) -> np.ndarray:
        """Decode `item` to (height, width, channels), in the file's own values and dtype."""
        with as_unreadable():
            return self._decode(item.fetch(), least_side)

    def to_tensor(self, pixels: np.ndarray) -> Tensor:
        settings = self.settings
        if pixels.shape[-1] != settings.num_channels and (pixels.shape[-1], settings.num_channels) != (1, 3):
            raise UnreadableImage(f"{pixels.shape[-1]} channels, where data.num_channels is {settings.num_channels}")
        if pixels.dtype != np.uint8 or settings.high_precision or settings.intensity_window or np.ma.isMA(pixels):
            values = scaled(pixels, settings.intensity_window)
            if not settings.high_precision and not has_own_range(pixels.dtype):
                check_from_0_to_1(values)
            pixels = values if settings.high_precision else (values.clip(0, 1) * 255).round().astype(np.uint8)
        return (
            torch.from_numpy(np.require(pixels, requirements=("C", "W")))
            .permute(2, 0, 1)
            .expand(settings.num_channels, -1, -1)
        )

    def _read(self, stored: Any, where: tuple[float, float]) -> Tensor:
        shrink_to = self.settings.shrink_to
        pixels = self._decode(stored, shrink_to)
        if self.settings.native_crop:
            # Cut first, because converting a large image costs as much as decoding it.
            top, left = (_offset(side, self.image_size, at) for side, at in zip(pixels.shape, where, strict=False))
            window = self.to_tensor(pixels[top : top + self.image_size, left : left + self.image_size].copy())
            rows, columns = (self.image_size - side for side in window.shape[1:])
            return F.pad(window, (columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2))
        image = self.to_tensor(pixels)
        return TF.resize(image, [shrink_to]) if 0 < shrink_to < min(image.shape[1:]) else image

    def _decode(self, stored: Any, least_side: int) -> np.ndarray:
        settings = self.settings
        channels = settings.num_channels if settings.is_set("num_channels") else None
        with as_unreadable(), _no_pillow_limit():
            # With bands, the highest says whether a fourth channel is one of them, and not alpha.
            pixels = decode(stored, settings.max_pixels, max(settings.bands, default=channels), least_side)
        if max(settings.bands, default=0) > pixels.shape[-1]:
            raise UnreadableImage(f"{pixels.shape[-1]} channels, where data.bands names channel {max(settings.bands)}")
        return pixels[..., [band - 1 for band in settings.bands]] if settings.bands else pixels


@dataclass(frozen=True)
class TrainedReader(ImageReader):
    """Reads for a trained model. If that takes floats of any size, only its mean and deviation tell their scale."""

    def _decode(self, stored: Any, least_side: int) -> np.ndarray:
        pixels, settings = super()._decode(stored, least_side), self.settings
        if settings.high_precision and not settings.intensity_window and pixels.shape[-1] in (1, settings.num_channels):
            check_like_training(pixels, settings.image_mean, settings.image_std, is_tensor=not is_file(stored))
        return pixels


@contextmanager
def as_unreadable() -> Iterator[None]:
    try:
        yield
    except (UnreadableImage, UsageError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise UnreadableImage(f"there is no file {error.filename}") from error
    except Exception as error:  # Decoders fail in many ways on damaged files.
        raise UnreadableImage(first_line(error)) from error


def _offset(side: int, window: int, at: float) -> int:
    spare = max(0, side - window)
    return spare // 2 if at == CENTRE[0] else int(at * (spare + 1))


@contextmanager
def _no_pillow_limit() -> Iterator[None]:
    """Turn off Pillow's size limit. `data.max_pixels` replaces it, and is checked before any pixel is decoded."""
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
