"""The endless stream of training batches, and the one way in which anything is loaded by workers."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_convert

from ..common.console import say
from ..common.errors import JepaError, first_line
from ..common.machine import STOP_SIGNALS, check_workers
from ..common.spawning import obstacle_to_workers
from .captions import NO_CAPTION
from .formats import UnreadableImage
from .handover import Packer
from .image_set import Item
from .memory_cache import MemoryCache
from .reading import CENTRE, ImageReader
from .rng import Draws, Purpose, generator
from .samplers import Sampler
from .unreadable import UnreadableFiles

Batch = dict[str, Any]

MORE_SHARED_MEMORY = "enlarge /dev/shm (in Docker, with --shm-size 8g)"


@dataclass(frozen=True)
class Sample:
    """A decoded image or video clip, with its label and captions."""

    image: Tensor  # (channels, height, width), or a clip (frames, channels, height, width)
    label: str | None = None
    captions: tuple[str, ...] = ()

    @classmethod
    def of(cls, item: Item, image: Tensor) -> "Sample":
        return cls(image, item.label, item.captions)


BatchBuilder = Callable[[list[Sample], Draws], Batch]


@dataclass(frozen=True)
class BatchLayout:
    """How a global batch is split into micro-batches, over processes and gradient accumulation steps."""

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


@dataclass
class TrainingData:
    sampler: Sampler
    size: int | None  # images in an epoch; unknown for a stream
    reader: ImageReader
    unreadable: UnreadableFiles
    with_labels: bool = True  # A method that is evaluated on its training samples must not see their labels.
    newly_unreadable: dict[str, str] = field(default_factory=dict)  # found by this process, and not yet counted
    source_size: int | None = None  # of the images that `unreadable` is about, if an epoch has only some of them
    cache: MemoryCache = field(default_factory=MemoryCache)

    def batches(
        self,
        build: BatchBuilder,
        layout: BatchLayout,
        *,
        seed: int,
        steps_done: int = 0,
        workers: int = 0,
        pin_memory: bool = False,
    ) -> Generator[Batch, None, None]:
        """This process's micro-batches from optimiser step `steps_done` on. Nothing earlier is decoded."""
        loaded = load_in_workers(
            _MicroBatches(self.sampler, self.reader, build, layout, seed, self.with_labels, self.cache),
            workers,
            sampler=itertools.count(steps_done * layout.accumulation),
            pin_memory=pin_memory,
            prepare_worker=_prepare_training_worker,
        )
        self.newly_unreadable = {}
        with closing(loaded):
            for result in loaded:
                if isinstance(result, JepaError):
                    raise result
                batch, unreadable, bookmarks = result
                self.sampler.bookmarks.update(bookmarks)
                self.newly_unreadable |= {
                    name: why for name, why in unreadable.items() if name not in self.unreadable.reasons
                }
                yield batch


@dataclass
class _MicroBatches(Dataset):
    sampler: Sampler
    reader: ImageReader
    build: BatchBuilder
    layout: BatchLayout
    seed: int
    with_labels: bool
    cache: MemoryCache

    def __getitem__(self, micro_step: int) -> Any:
        first, size = self.layout.first_position(micro_step), self.layout.micro_batch
        unreadable: dict[str, str] = {}
        before = dict(self.sampler.bookmarks)
        try:
            samples = [self._sample(position, unreadable) for position in range(first, first + size)]
            batch = self.build(samples, Draws(self.seed, first, size))
        except JepaError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        moved = {key: bookmark for key, bookmark in self.sampler.bookmarks.items() if bookmark != before.get(key)}
        return batch, unreadable, moved

    def _sample(self, position: int, unreadable: dict[str, str]) -> Sample:
        where = CENTRE
        if self.reader.reads_a_part:
            where = tuple(generator(self.seed, Purpose.WINDOW, position).random(2))
        for item in self.sampler.items_at(position, self.seed):
            try:
                if self.reader.settings.reads_captions and not item.captions:
                    raise UnreadableImage(NO_CAPTION)
                image = self.cache.read(self.reader, item, where)
                return Sample.of(item if self.with_labels else item._replace(label=None), image)
            except UnreadableImage as error:
                unreadable[item.name] = str(error)
        raise UnreadableFiles(0, unreadable).error("The images can no longer be read")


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


def _prepare_training_worker() -> None:
    # Signals reach the whole process group, and the trainer needs its workers to finish the step.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    hide_worker_from_datasets()


def hide_worker_from_datasets() -> None:
    """Hide torch's worker info, or an iterable data set would shard data that the sampler has already sharded."""
    torch.utils.data._utils.worker._worker_info = None
