"""Extracting the features of any number of images, in order, on any number of processes."""

import itertools
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import Dataset

from ...common.console import progress_bar, say
from ...common.errors import JepaError
from ...data.formats import UnreadableFiles, UnreadableImage
from ...data.reading import ImageReader
from ...data.sources.source import Split
from ...data.table import Fetched, Item, SampleTable
from ...data.workers import hide_worker_from_datasets, load_in_workers
from ..evaluator import Subject
from .stored_samples import StoredVector, are_stored

STORED_AT_ONCE = 4096


@dataclass(frozen=True)
class Extracted:
    items: list[Item]  # without their pixels
    features: list[np.ndarray]  # one array for each subject


@dataclass(frozen=True)
class Extractor:
    """Runs several subjects over a split, and decodes each image only once."""

    reader: ImageReader
    subjects: Sequence[Subject]
    pooling: str
    batch_size: int
    workers: int

    def __call__(self, split: Split, unreadable: UnreadableFiles, title: str = "") -> Iterator[Extracted]:
        """Yield all batches on every process, so all must iterate to the end. With no `title`, one works alone."""
        if are_stored(split):
            yield from self._stored(cast(SampleTable, split), unreadable)
            return
        state = PartialState()
        rank, processes = (state.process_index, state.num_processes) if title else (0, 1)
        size = len(split) if isinstance(split, SampleTable) else None
        preparations = {id(subject.prepare): subject.prepare for subject in self.subjects}  # Subjects may share one.
        own = load_batches(split, self._own_batches(split, rank, processes), self.reader, preparations, self.workers)
        unit = " clips" if self.reader.settings.is_video else " images"
        with closing(own), progress_bar(total=size, desc=title, unit=unit, disable=not title) as bar:
            seen = 0
            while results := self._next_round(own, processes):
                for extracted, failures in results:
                    unreadable.reasons |= failures
                    seen += len(extracted.items) + len(failures)
                    bar.update(len(extracted.items) + len(failures))
                    unreadable.check_so_far(size, seen)
                    if extracted.items:
                        yield extracted

    def _stored(self, samples: SampleTable, unreadable: UnreadableFiles) -> Iterator[Extracted]:
        """Samples that are features already. Every subject gets those."""
        for item in samples.items():
            if not isinstance(item.fetch, StoredVector):
                unreadable.reasons[item.name] = "the file of features does not have it"
        unreadable.check(len(samples))
        items = (item for item in samples.items() if isinstance(item.fetch, StoredVector))
        while batch := list(itertools.islice(items, STORED_AT_ONCE)):
            yield Extracted(batch, [np.concatenate([item.fetch() for item in batch])] * len(self.subjects))

    def _own_batches(self, split: Split, rank: int, processes: int) -> Iterator:
        """This process's batches, as rows of a set or items of a stream. A stream is read here, not in each worker."""
        size = self.batch_size
        if isinstance(split, SampleTable):
            batches: Iterator = (range(len(split))[first : first + size] for first in range(0, len(split), size))
        else:
            items = split.items()
            batches = iter(lambda: list(itertools.islice(items, size)), [])
        return itertools.islice(batches, rank, None, processes)

    def _next_round(self, own: Iterator, processes: int) -> list[tuple[Extracted, dict[str, str]]]:
        """Encode and gather one batch from each process that still has one, so that nothing needs padding."""
        results = []
        for items, inputs, failures in itertools.islice(own, 1):
            encoded = (subject.encode(inputs[id(subject.prepare)], self.pooling) for subject in self.subjects)
            features = [each.float().cpu().numpy() for each in encoded] if items else []
            results.append((Extracted(items, features), failures))
        return gather_object(results) if processes > 1 else results


def load_batches(
    split: Split, batches: Iterator, reader: ImageReader, preparations: dict[int, Callable], workers: int
) -> Generator[tuple[list[Item], dict[int, Any], dict[str, str]], None, None]:
    """Decode `batches`, which are ranges of a table's rows or lists of a stream's items.

    Yields the readable items of each, their inputs by each of the `preparations`, and why the others failed.
    """
    decoder = _Decoder(split if isinstance(split, SampleTable) else None, reader, preparations)
    first = list(itertools.islice(batches, 1))
    if decoder.images is None and not all(_is_encoded(item) for batch in first for item in batch):
        workers = 0
    work = itertools.chain(first, batches)
    loaded = load_in_workers(decoder, workers, collate=tuple, prepare_worker=hide_worker_from_datasets, sampler=work)
    with closing(loaded):
        for batch in loaded:
            if isinstance(batch[0], JepaError):
                raise batch[0]
            yield batch


def report_unreadable(unreadable: UnreadableFiles) -> None:
    for name, reason in unreadable.reasons.items():
        say(f"Warning: skipped {name}: {reason}")


def _batch_of(inputs: Sequence[Tensor]) -> Any:
    """Stack the inputs, unless they are videos with different numbers of clips."""
    return torch.stack(list(inputs)) if len({each.shape for each in inputs}) == 1 else list(inputs)


def _is_encoded(item: Item) -> bool:
    """Whether a worker can be sent the item as it is. Pickling would decode a PIL image, and lose its tags."""
    return not isinstance(item.fetch, Fetched) or isinstance(item.fetch.stored, bytes | str | os.PathLike | Exception)


@dataclass
class _Decoder(Dataset):
    """Turns rows of `images`, or a list of a stream's items, into a batch."""

    images: SampleTable | None
    reader: ImageReader
    preparations: dict[int, Callable[[Tensor], Tensor]]

    def __getitem__(self, work: range | list[Item]) -> tuple:
        items = map(cast(SampleTable, self.images).item, work) if isinstance(work, range) else work
        read, inputs, failures = [], [], {}
        for item in items:
            try:
                image = self.reader.read(item)
            except UnreadableImage as error:
                failures[item.name] = str(error)
            except JepaError as error:
                return (error,)  # Raised in a worker, it would arrive wrapped in a traceback.
            else:
                read.append(item._replace(fetch=Fetched(None), mask=None))  # It is sent to other processes.
                inputs.append([prepare(image).clone() for prepare in self.preparations.values()])
        stacked = (_batch_of(column) for column in zip(*inputs, strict=True))
        return read, dict(zip(self.preparations, stacked, strict=False)), failures
