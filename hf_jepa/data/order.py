"""Which image stands at each position of the endless stream, and which process takes it."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from .draws import Purpose, generator


@lru_cache(maxsize=8)
def _epoch_order(seed: int, length: int, epoch: int) -> np.ndarray:
    return generator(seed, Purpose.ORDER, epoch).permutation(length)


def index_at(position: int, length: int, seed: int) -> int:
    """Every epoch visits each of `length` images once; batches run on across the ends of epochs."""
    epoch, offset = divmod(position, length)
    return int(_epoch_order(seed, length, epoch)[offset])


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is cut into micro-batches and dealt to the processes."""

    micro_batch: int
    accumulation: int = 1
    processes: int = 1
    rank: int = 0

    @property
    def global_batch(self) -> int:
        return self.micro_batch * self.accumulation * self.processes

    def first_position(self, micro_step: int) -> int:
        """Where this process's micro-batch number `micro_step`, counted from 0, starts in the stream."""
        return (micro_step * self.processes + self.rank) * self.micro_batch
