"""Images that are sampled from a prior or from the data, with the same result on any number of processes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn import functional as F

from ...common.errors import JepaError
from ...data.formats import UnreadableFiles
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.table import Item, SampleTable
from ..features.eval_subset import read_views, sample_items


class Generated(NamedTuple):
    rows: range  # the positions of these images among all that were requested
    images: Tensor  # uint8 (batch, 3, side, side), on the CPU


def own_batches(count: int, batch_size: int) -> list[range]:
    """This process's share of the batches of `count` rows."""
    state = PartialState()
    starts = range(0, count, batch_size)[state.process_index :: state.num_processes]
    return [range(start, min(count, start + batch_size)) for start in starts]


def gather_in_order(own: list[tuple[range, Tensor]]) -> Tensor:
    """Gather every process's results for its `own_batches` into one tensor, in order. All processes must call it."""
    parts = gather_object([(rows.start, values.cpu().numpy()) for rows, values in own])
    return torch.cat([torch.from_numpy(values) for _, values in sorted(parts, key=lambda part: part[0])])


def seeded_generator(seed: int, rows: range) -> torch.Generator:
    return torch.Generator().manual_seed(int(generator(seed, Purpose.SAMPLING, rows.start).integers(2**63)))


def as_bytes(images: Tensor) -> Tensor:
    if not images.isfinite().all():
        raise JepaError("The pictures are not finite: training diverged, or the guidance is far too high.")
    return images.mul(255).round().byte().cpu()


def generated(prior: Any, labels: Sequence[int], batch_size: int, seed: int, **options: Any) -> Iterator[Generated]:
    """Generate one image for each of `labels`, and yield this process's share of the batches."""
    for rows in own_batches(len(labels), batch_size):
        images = prior.generate(list(labels[rows.start : rows.stop]), seeded_generator(seed, rows), **options)
        yield Generated(rows, as_bytes(images))


def powers_of_two(most: int) -> list[int]:
    """Return the powers of two below `most`, followed by `most`."""
    return sorted({most, *(2**power for power in range(most.bit_length()))})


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
