"""Fixed samples, decoded once and shared out among the processes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from ...data.formats import UnreadableImage
from ...data.image_set import UNLABELLED, ImageSet, Item
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.video.reading import ClipReader

MOST_CLIP_BYTES = 2 * 2**30


@torch.no_grad()
def rows_of_views(function: Callable[[Tensor], Tensor], groups: Sequence[list[Tensor]], batch_size: int) -> Tensor:
    """The rows that `function` gives for `groups` of views from `read_views`, from all processes, in their order."""
    parts = []
    for views in groups:
        batches = (torch.stack(views[start : start + batch_size]) for start in range(0, len(views), batch_size))
        parts += gather_object([function(batch).cpu().numpy() for batch in batches])
    return torch.from_numpy(np.concatenate(parts))


def monitor_sizes(reader: ImageReader) -> tuple[int, int]:
    """Of the bank and the queries. Left at their defaults, they shrink until the clips fit into memory."""
    settings = reader.settings
    sizes = settings.knn_bank_size, settings.knn_query_size
    if not isinstance(reader, ClipReader) or settings.changed(("knn_bank_size", "knn_query_size")):
        return sizes
    share = min(1, MOST_CLIP_BYTES / (sum(sizes) * reader.num_frames * 3 * reader.image_size**2))
    return math.ceil(share * sizes[0]), math.ceil(share * sizes[1])


def read_views(items: list[Item], reader: ImageReader) -> tuple[list[Item], list[Tensor], dict[str, str]]:
    """The readable items, this process's share of their views, and what was wrong with the others."""
    views, failures = [], []
    with PartialState().split_between_processes(items) as own_items:
        for item in own_items:
            try:
                views.append(reader.read_view(item))
            except UnreadableImage as error:
                failures.append((item.name, str(error)))
    failed = dict(gather_object(failures))
    return [item for item in items if item.name not in failed], views, failed


def sample_items(images: ImageSet, most: int, labelled: bool) -> list[Item]:
    """Not by the run's seed, so that scores of different runs can be compared."""
    rows = np.arange(len(images))
    if labelled:
        rows = rows[images.labels.ids != UNLABELLED] if images.labels else rows[:0]
    return [images.item(int(row)) for row in generator(0, Purpose.SUBSET).permutation(rows)[:most]]
