"""The endless stream of training batches."""

import itertools
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from ..common.errors import JepaError
from .cache import MemoryCache
from .formats import NO_CAPTION, UnreadableFiles, UnreadableImage
from .reading import CENTRE, ImageReader
from .rng import Draws, Purpose, generator
from .samplers import Sampler
from .table import Item
from .workers import load_in_workers, prepare_training_worker

Batch = dict[str, Any]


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
            prepare_worker=prepare_training_worker,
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
