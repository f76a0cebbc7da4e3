"""Samplers, which choose the image at each position of a run's endless sequence of samples."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from .rng import Purpose, generator
from .table import Item, SampleTable

Bookmarks = dict[str, list[int]]

MAX_SUBSTITUTES = 1000
MIXING_PERIOD = 1000


class Sampler(Protocol):
    bookmarks: Bookmarks
    """The read positions of streams. They make resuming fast, and never change which sample is at a position."""

    def items_at(self, position: int, seed: int) -> Iterator[Item]:
        """Yield the image at `position`, then the substitutes to try if it is unreadable."""


class ShuffledSampler:
    """Every epoch visits each image once. Batches run on across the ends of epochs."""

    def __init__(self, images: SampleTable) -> None:
        self.images = images
        self.bookmarks: Bookmarks = {}
        self._epoch: tuple[int, int] | None = None
        self._order: np.ndarray = np.empty(0)

    def items_at(self, position: int, seed: int) -> Iterator[Item]:
        epoch, offset = divmod(position, len(self.images))
        if self._epoch != (seed, epoch):
            self._epoch, self._order = (
                (seed, epoch),
                generator(seed, Purpose.ORDER, epoch).permutation(len(self.images)),
            )
        yield self.images.item(int(self._order[offset]))
        yield from substitutes(self.images, position, seed)


def substitutes(images: SampleTable, position: int, seed: int) -> Iterator[Item]:
    """Yield replacements for an unreadable image. They are seeded by `position`, so a resume needs no record."""
    random = generator(seed, Purpose.SUBSTITUTE, position)
    for index in random.choice(len(images), min(len(images), MAX_SUBSTITUTES), replace=False):
        yield images.item(int(index))


class MixedSampler:
    """Mixes samplers by weight. Each gets its share of every 1,000 positions, at least one, reshuffled each time."""

    def __init__(self, samplers: Sequence[Sampler], weights: Sequence[float], bookmarks: Bookmarks) -> None:
        self.samplers = samplers
        self.bookmarks = bookmarks  # shared with the streams among `samplers`
        self.quotas = tuple(max(1, round(MIXING_PERIOD * weight / sum(weights))) for weight in weights)

    def items_at(self, position: int, seed: int) -> Iterator[Item]:
        period, slot = divmod(position, sum(self.quotas))
        turns = _turns(seed, self.quotas, period)
        source = int(turns[slot])
        own_position = period * self.quotas[source] + int(np.count_nonzero(turns[:slot] == source))
        return self.samplers[source].items_at(own_position, seed + source)


@lru_cache(maxsize=4)
def _turns(seed: int, quotas: tuple[int, ...], period: int) -> np.ndarray:
    return generator(seed, Purpose.MIXTURE, period).permutation(np.repeat(np.arange(len(quotas)), quotas))
