"""A fixed sample of real images, which generated ones are compared with."""

from dataclasses import dataclass

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn import functional as F

from ...data.formats import UnreadableFiles
from ...data.reading import ImageReader
from ...data.table import Item, SampleTable
from ..features.eval_subset import read_views, sample_items


@dataclass(frozen=True)
class RealImages:
    """A fixed sample of decoded real images. Every process holds all of them."""

    items: list[Item]
    views: Tensor  # uint8 (images, 3, side, side)
    unreadable: dict[str, str]

    @classmethod
    def read(cls, images: SampleTable, most: int, reader: ImageReader, side: int, labelled: bool) -> "RealImages":
        items, own, failed = read_views(sample_items(images, most, labelled), reader)
        if not items:
            raise UnreadableFiles(0, failed).error("Too few images can be read to measure the run on")
        views = gather_object([shrunk(view[None], side)[0].numpy() for view in own])
        return cls(items, torch.stack([torch.from_numpy(view) for view in views]), failed)


def shrunk(images: Tensor, side: int) -> Tensor:
    """Resize images to `side` pixels, the size of a decoder's output."""
    return images if images.shape[-1] == side else F.interpolate(images, side, mode="bilinear", antialias=True)
