"""`hf-jepa search --groups`: near-duplicates as groups, each with the one sample to keep."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch.nn import functional as F

from ..data.formats import UnreadableImage
from ..data.reading import ImageReader
from ..data.settings import DataSettings
from ..data.table import Item
from ..evaluation.features.gallery import FeatureFile


def duplicate_groups(
    gallery: FeatureFile, paired: Iterable[int], least: float, rank: Callable[[int], tuple]
) -> list[list[int]]:
    """Group the `paired` rows. The first of each group has the lowest `rank`, and all others are `least` like it.

    Linking pairs would not do: the frames of a slow scene form a chain, whose ends are no copies of each other.
    """
    rows = sorted(set(paired), key=rank)
    vectors, groups = F.normalize(torch.from_numpy(gallery.vectors[rows]).float()), []
    is_left = torch.ones(len(rows), dtype=torch.bool)
    for place in range(len(rows)):
        if is_left[place]:
            members = place + ((vectors[place:] @ vectors[place] >= least) & is_left[place:]).nonzero()[:, 0]
            is_left[members] = False
            groups.append([rows[member] for member in members])
    return sorted((group for group in groups if len(group) > 1), key=len, reverse=True)


def quality(item: Item, settings: DataSettings) -> tuple[int, int]:
    """An image's pixels, and its file's bytes. 0 stands for what is not known."""
    pixels = size = 0
    if not settings.is_video:
        with suppress(UnreadableImage):
            height, width = ImageReader(settings).stored_pixels(item).shape[:2]
            pixels = height * width
    if file := getattr(item.fetch, "file", None):
        with suppress(OSError):
            size = Path(file).stat().st_size
    return pixels, size
