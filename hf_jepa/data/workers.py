"""The one way in which anything is loaded by workers, and how they hand their results to the main process."""

import math
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset, default_convert

from ..common.console import say
from ..common.errors import first_line
from ..common.machine import STOP_SIGNALS, check_workers
from ..common.spawning import obstacle_to_workers

SHARED_MEMORY = Path("/dev/shm")
MORE_SHARED_MEMORY = "enlarge /dev/shm (in Docker, with --shm-size 8g)"


@dataclass(frozen=True)
class Parcel:
    """An object that is already pickled. The receiver gets the object, and not the parcel."""

    pickled: bytes

    def __reduce__(self) -> tuple[Callable[[bytes], Any], tuple[bytes]]:
        return pickle.loads, (self.pickled,)


@dataclass
class Packer:
    """A worker's `collate_fn`. The main process receives the collated result, and whether it took the pipe.

    Torch would pickle the result in a background thread, where a failure is only printed and the main process waits
    for ever. Here the worker itself pickles it, so a failure is either remedied or raised.
    """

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


def load_in_workers(
    dataset: Dataset,
    workers: int,
    *,
    batch_size: int | None = None,
    collate: Callable[[Any], Any] = default_convert,
    prepare_worker: Callable[[], None] | None = None,
    **options: Any,
) -> Generator[Any, None, None]:
    """Yield what a `DataLoader` with these `options` would, also with little shared memory or with spawned workers.

    If workers cannot start, this process does their work. Closing the generator ends them.
    """
    check_workers(workers, "num_workers")
    # Without a generator of its own, a loader would draw from the global one.
    loader = partial(DataLoader, dataset, batch_size, generator=torch.Generator(), **options)
    loaded = None
    if workers:
        start_worker = partial(_start_worker, prepare_worker)
        loaded = _started(loader(num_workers=workers, collate_fn=Packer(collate, workers), worker_init_fn=start_worker))
    if loaded is None:
        yield from loader(collate_fn=collate)
        return
    try:
        for result, took_the_pipe in loaded:
            if took_the_pipe:
                _warn_once(f"shared memory is short, so loading is slower. For full speed, {MORE_SHARED_MEMORY}.")
            yield result
    finally:
        _stop_workers(loaded)


def _started(loader: DataLoader) -> Iterator | None:
    """Start the workers of `loader`. If they cannot start, say why and return None."""
    if not (obstacle := obstacle_to_workers(loader.dataset)):
        others = set(multiprocessing.active_children())
        try:
            multiprocessing.Lock()  # Even this needs shared memory, and a loader would fail less cleanly.
            return iter(loader)
        except (OSError, RuntimeError) as error:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            obstacle = f"they could not be started ({first_line(error)}). Ask for fewer, or {MORE_SHARED_MEMORY}."
    _warn_once(f"loading without workers, because {obstacle}")
    return None


def _stop_workers(loaded: Any) -> None:
    """End the workers now. At the interpreter's exit, one that ignores SIGTERM would be waited for."""
    try:
        loaded._shutdown_workers()
    finally:
        for worker in loaded._workers:
            worker.kill()


@cache
def _warn_once(text: str) -> None:
    say(f"Warning: {text}")


def _start_worker(prepare: Callable[[], None] | None, worker: int) -> None:
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    if prepare:
        prepare()


def _exit_with_the_parent() -> None:
    """Without this, the worker of a killed run would wait for ever to write to a full pipe."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def prepare_training_worker() -> None:
    # Signals reach the whole process group, and the trainer needs its workers to finish the step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    hide_worker_from_datasets()


def hide_worker_from_datasets() -> None:
    """Hide torch's worker info, or an iterable data set would shard data that the sampler has already sharded."""
    torch.utils.data._utils.worker._worker_info = None
