"""How a loader worker hands a result to the main process: through shared memory, or a pipe if that has no room.

Torch would pickle the result in a background thread, where a failure is only printed and the main process waits for
ever. Here the worker itself pickles it, so a failure is either remedied or raised.
"""

import math
import pickle
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

SHARED_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class Parcel:
    """An object that is already pickled. The receiver gets the object, and not the parcel."""

    pickled: bytes

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self.pickled,)


@dataclass
class Packer:
    """A worker's `collate_fn`. The main process receives the collated result, and whether it took the pipe."""

    collate: Callable[[Any], Any]
    workers: int
    sharing_has_failed: bool = False  # A failed attempt can leak memory, so none follows it.

    def __call__(self, loaded: Any) -> Parcel:
        result = self.collate(loaded)
        # All workers may take their share at the same moment, and NCCL needs shared memory too.
        if not self.sharing_has_failed and 2 * self.workers * _tensor_bytes(result) <= _free_shared_memory():
            try:
                return Parcel(bytes(ForkingPickler.dumps((result, False))))
            except (RuntimeError, OSError):
                self.sharing_has_failed = True
        return Parcel(pickle.dumps((result, True)))


def _tensor_bytes(result: Any) -> int:
    return sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def _free_shared_memory() -> float:
    """Bytes that may be shared now. Asking first matters, because writing past the limit can kill a process."""
    if sys.platform != "linux" or not SHARED_MEMORY.is_dir():
        return math.inf
    import resource

    largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return min(shutil.disk_usage(SHARED_MEMORY).free, math.inf if largest_file < 0 else largest_file)
