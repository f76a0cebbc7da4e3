"""The baseline that needs no training: the pixels themselves as features."""

import statistics
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ..data.formats import UnreadableImage
from ..data.image_set import ImageSet
from ..data.reading import ImageReader

LARGEST_SIDE = 32
# Fixed, so that the baseline of a data set does not depend on any model's processor.
MEAN, STD = 0.4, 0.3


def pixel_features(images: Tensor) -> Tensor:
    """(batch, channels, size, size) to (batch, features)."""
    if images.shape[-1] > LARGEST_SIDE:
        images = TF.resize(images, [LARGEST_SIDE, LARGEST_SIDE])
    return (TF.to_dtype(images, torch.float32, scale=True).flatten(1) - MEAN) / STD


def pixel_tokens(images: Tensor) -> Tensor:
    """The same as (batch, cells, features), on a grid of about 4x4."""
    patch = max(1, images.shape[-1] // 4)
    return F.unfold(pixel_features(images).view_as(images), patch, stride=patch).transpose(1, 2)


def view_side(images: ImageSet, reader: ImageReader) -> int:
    """The images' own size, where that is small."""
    sides = []
    for index in range(0, len(images), max(1, len(images) // 16)):
        with suppress(UnreadableImage):
            sides.append(min(reader.read(images.item(index)).shape[1:]))
    return min(LARGEST_SIDE, statistics.median_low(sides or [LARGEST_SIDE]))
