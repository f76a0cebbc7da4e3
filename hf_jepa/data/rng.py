"""Random numbers that depend on a sample's position in the run, and not on the worker, rank or batch."""

import math
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """Separates the random streams that come from one seed. Saved runs depend on these values."""

    ORDER = 0
    UNIFORM = 1
    SAMPLE = 2
    BATCH = 3
    SUBSET = 4
    TORCH = 5
    SUBSTITUTE = 6
    MIXTURE = 7
    BUFFER = 8
    WINDOW = 9
    HOLDOUT = 10
    DIRECTIONS = 11
    MIXUP = 12
    SAMPLING = 13
    VIEWS = 14


def generator(seed: int, purpose: Purpose, *keys: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *keys)))


class Draws:
    """The random number generator of one batch: `size` samples, from position `first` in the run's sample order.

    Each call gives new numbers. A batch builder must make the same calls for every batch.
    """

    def __init__(self, seed: int, first: int, size: int) -> None:
        self.seed = seed
        self.first = first
        self.size = size
        self._calls = 0

    def uniform(self, *shape: int) -> np.ndarray:
        """Uniform random numbers in [0, 1), of shape (size, *shape). A sample gets the same row in any batch."""
        stream = self._next(Purpose.UNIFORM)
        assert isinstance(stream.bit_generator, np.random.PCG64)
        stream.bit_generator.advance(self.first * math.prod(shape))
        return stream.random((self.size, *shape))

    def normal(self, *shape: int) -> np.ndarray:
        """Standard normal random numbers of shape (size, *shape), made from `uniform` by the Box-Muller transform."""
        radius, angle = self.uniform(*shape).astype(np.float32), self.uniform(*shape).astype(np.float32)
        return np.sqrt(-2 * np.log(radius.clip(min=2**-30))) * np.cos(np.float32(2 * np.pi) * angle)

    def per_sample(self) -> list[np.random.Generator]:
        """A generator for each sample, for work that cannot tell how many numbers it will need."""
        self._calls += 1
        positions = range(self.first, self.first + self.size)
        return [generator(self.seed, Purpose.SAMPLE, self._calls, position) for position in positions]

    def per_batch(self) -> np.random.Generator:
        """One generator for the whole per-device batch. Its numbers depend on how the global batch is split."""
        return self._next(Purpose.BATCH, self.first)

    def _next(self, purpose: Purpose, *keys: int) -> np.random.Generator:
        self._calls += 1
        return generator(self.seed, purpose, self._calls, *keys)
