"""The baseline that needs no training: the pixels themselves as features."""

import statistics
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ...data.copies import thumbnail
from ...data.formats import UnreadableImage
from ...data.reading import ImageReader
from ...data.table import SampleTable
from ...data.transforms import evaluation_view
from ...models.time_pooling import pool_time
from ..evaluator import Subject
from .stored_samples import are_stored

LARGEST_SIDE = 32
LARGEST_CLIP_SIDE, CLIP_FRAMES = 16, 8  # Pooled over time, that is as many values as an image has.
# Fixed, so that the baseline of a data set does not depend on any model's processor.
MEAN, STD = 0.4, 0.3


def pixel_baseline(side: int, time_pooling: str = "both") -> Subject:
    """Build the raw-pixel baseline. Each image is first resized and cropped to a square of `side` pixels."""

    def encode(images: Tensor, pooling: str) -> Tensor:
        return pixel_tokens(images) if pooling == "tokens" else pixel_features(images, time_pooling)

    return Subject("pixels", encode, prepare=partial(_view, size=side))


def _view(image: Tensor, size: int) -> Tensor:
    """The centre of an image, or of `CLIP_FRAMES` frames from all along a video's clips."""
    if image.ndim == 4:
        image = image[(2 * torch.arange(CLIP_FRAMES) + 1) * len(image) // (2 * CLIP_FRAMES)]
    return evaluation_view(image, size)


def thumbnails_of(pixels: Subject) -> Subject:
    """A subject whose features are the thumbnails that show near copies. It shares the preparation of `pixels`."""
    return Subject("thumbnails", lambda images, _: thumbnails(images), prepare=pixels.prepare)


def thumbnails(images: Tensor) -> Tensor:
    return torch.stack(list(map(thumbnail, images)))


def pixel_features(images: Tensor, time_pooling: str = "both") -> Tensor:
    """Downsize images or clips and flatten them to (batch, features). Clips are pooled as a model's features are."""
    flat = _small(images).flatten(-3)
    return pool_time(flat, time_pooling) if images.ndim == 5 else flat


def pixel_tokens(images: Tensor) -> Tensor:
    """Downsize images or clips and cut them into a grid of about 4x4 patches, as (batch, cells, features)."""
    planes = _small(images).flatten(1, -3)  # A clip's frames count as channels.
    patch = max(1, planes.shape[-1] // 4)
    return F.unfold(planes, patch, stride=patch).transpose(1, 2)


def _small(images: Tensor) -> Tensor:
    side = LARGEST_CLIP_SIDE if images.ndim == 5 else LARGEST_SIDE
    if images.shape[-1] > side:
        images = TF.resize(images, [side, side])
    return (TF.to_dtype(images, torch.float32, scale=True) - MEAN) / STD


def view_side(images: SampleTable, reader: ImageReader) -> int:
    """Choose the resolution of the pixel baseline: the images' median short side, up to `LARGEST_SIDE`."""
    if are_stored(images):
        return LARGEST_SIDE
    sides = []
    for index in range(0, len(images), max(1, len(images) // 16)):
        with suppress(UnreadableImage):
            sides.append(min(reader.read(images.item(index)).shape[-2:]))
    return min(LARGEST_SIDE, statistics.median_low(sides or [LARGEST_SIDE]))
