"""The rows of a data set that is handed over in Python: one of `datasets`, of torch, or any sequence of images."""

import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from ...common.errors import UsageError
from ..settings import DataSettings
from ..streams import Stream
from ..table import Description, Fetched, Item, Labels, SampleTable, label_name
from ..video.frames import is_frame
from .columns import Columns, captions_in, find_column, media_names
from .hf_datasets import dataset_rows, with_usable_splits
from .source import Parts, Source

MAX_ITEMS_READ_FOR_LABELS = 10_000
ITEMS_LOOKED_AT = 8


def python_rows(dataset: Any, source: Source, by_path: bool) -> Parts:
    """The rows of a data set, or one image. With `by_path`, a list of paths has those as ids, and not row numbers."""
    import datasets

    source.is_iterable = isinstance(dataset, IterableDataset | datasets.IterableDataset | datasets.IterableDatasetDict)
    if isinstance(
        dataset, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict
    ):
        return dataset_rows(dataset, source)
    if isinstance(dataset, IterableDataset):
        return [Stream([partial(_streamed_rows, dataset, source.settings)])]
    dataset = [dataset] if _is_one_image(dataset, source.settings) else dataset
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or isinstance(dataset, Mapping):
        raise UsageError(f"A {type(dataset).__name__} is not a data set. Paths go in the recipe's data.train.")
    if not len(dataset):
        return []
    table = _sequence_table(dataset, source)
    return [
        table.with_columns(id=table.files())
        if by_path and isinstance(dataset, list | tuple) and all(table.files())
        else table
    ]


def _is_one_image(data: Any, settings: DataSettings) -> bool:
    """Whether `data` is a PIL image, or an array that would otherwise be read as one image for each of its rows."""
    if isinstance(data, np.ndarray | torch.Tensor) and data.dtype != object and not settings.is_video:
        channels = data.shape[0 if isinstance(data, torch.Tensor) else -1] if data.ndim == 3 else None
        return data.ndim == 2 or channels in (1, 3) or (channels == 4 and isinstance(data, np.ndarray))
    return isinstance(data, Image.Image)


@dataclass(slots=True)
class _Entry:
    """An `Item.fetch` for an entry of a sequence."""

    dataset: Any
    row: int
    settings: DataSettings
    columns: Columns  # if the entries are dictionaries

    def __call__(self) -> Any:
        return _image_in(self.dataset[self.row], self.settings)

    @property
    def file(self) -> str | None:
        if isinstance(self.dataset, list | tuple):
            stored = _image_in(_entry(self.dataset, self.row), self.settings)
        else:  # an `ImageFolder` or the like
            inner, index = _innermost(self.dataset, self.row)
            samples = getattr(inner, "samples", None)
            is_known = isinstance(samples, list) and isinstance(samples[0], tuple) and len(samples) == len(inner)
            stored = samples[index][0] if is_known else None  # type: ignore[index]
        return os.fsdecode(stored) if isinstance(stored, str | os.PathLike) else None

    def item(self) -> Item:
        return _item(self.row, self, _entry(self.dataset, self.row), self.columns, self.settings)

    def described(self, item: Item) -> Item:
        if not (self.settings.reads_captions or self.columns.start or self.columns.end):
            return item
        own = self.item()
        return item._replace(span=own.span, description=own.description)


def _sequence_table(dataset: Any, source: Source) -> SampleTable:
    """Reading an entry of a torch data set decodes its image, so the entries of a long one are left unread."""
    settings, is_costly, rows = source.settings, not isinstance(dataset, list | tuple), range(len(dataset))
    first = next((entry for row in rows[:ITEMS_LOOKED_AT] if (entry := _entry(dataset, row)) is not None), None)
    is_short, columns = len(dataset) <= MAX_ITEMS_READ_FOR_LABELS, Columns()
    if isinstance(first, Mapping):

        def cells(key: str) -> Iterator[Any]:
            return (_scalar((_entry(dataset, row) or {}).get(key)) for row in rows)

        columns = Columns.find(first, settings, source.notes.append, cells if is_short or not is_costly else None)
    entries = [_Entry(dataset, row, settings, columns) for row in rows]
    declared = _declared_labels(dataset, entries)
    starts_with_labels = not declared and any(entry.item().label for entry in entries[:ITEMS_LOOKED_AT])
    if not is_costly or (is_short and (starts_with_labels or columns.split or columns.group)):
        table = with_usable_splits(SampleTable.of(entry.item() for entry in entries), columns, source)
    else:
        table = SampleTable.of_files(rows, entries)
    if is_costly:  # `described` adds these.
        table = table.with_columns(span=[None] * len(rows), description=[None] * len(rows))
    table = replace(table, labels=declared or (table.labels if is_short else None), is_costly_to_describe=is_costly)

    if table.labels or settings.ignores_labels or settings.reads_captions:
        return table
    if starts_with_labels:
        source.notes.append(
            f"The labels of more than {MAX_ITEMS_READ_FOR_LABELS:,} items are not read, because each comes with its "
            "decoded image. Give the data set a `targets` list."
        )
    elif isinstance(first, Mapping):
        others = [key for key in first if _scalar(first[key]) and first[key] is not _image_in(first, settings)]
        source.notes += replace(columns, labels=()).note_unused("the data set", others, settings)
    elif isinstance(first, tuple | list) and len(first) == 2 and not settings.is_video:
        source.notes.append("The second part of each item is not used, because it is not one class.")
    return table


def _streamed_rows(dataset: Any, settings: DataSettings) -> Iterator[Item]:
    for number, entry in enumerate(dataset):
        columns = Columns.find(entry, settings, lambda _: None) if isinstance(entry, Mapping) else Columns()
        yield _item(number, Fetched(_image_in(entry, settings)), entry, columns, settings)


def _entry(dataset: Any, row: int) -> Any:
    try:
        return dataset[row]
    except Exception:  # It is counted and reported when its image is read.
        return None


def _image_in(entry: Any, settings: DataSettings) -> Any:
    if isinstance(entry, Mapping):
        usual = (*media_names(settings), "pixelvalues", "pixelvaluesvideos")
        if (key := find_column(entry, settings.image_column, usual, "image_column")) is None:
            raise UsageError(f"No key holds {settings.noun}. Name one of {', '.join(entry)} with data.image_column.")
        return entry[key]
    if not isinstance(entry, tuple | list):
        return entry
    return list(entry) if settings.is_video and all(map(is_frame, entry)) else entry[0]


def _item(id: int, fetch: Any, entry: Any, columns: Columns, settings: DataSettings) -> Item:
    """The row of an image, a pair or a dictionary."""
    if isinstance(entry, Mapping):
        scalars = {key: _scalar(entry.get(key)) for key in (*columns.labels, columns.group, columns.split) if key}
        return columns.item(id, fetch, {**entry, **scalars})
    is_frames = settings.is_video and isinstance(entry, tuple | list) and all(map(is_frame, entry))
    second = entry[1] if isinstance(entry, tuple | list) and len(entry) > 1 and not is_frames else None
    if settings.reads_captions and isinstance(second, str | list | tuple):
        return Item(id, None, fetch, description=Description(captions_in(second)))
    return Item(id, _scalar(second), fetch)


def _scalar(label: Any) -> str | None:
    """The label as a class name, or None for a mask, a box or anything else that is not one class."""
    if getattr(label, "shape", None) == ():
        label = label.item()
    return label_name(label) if isinstance(label, str | int | float) else None


def _declared_labels(dataset: Any, entries: list[_Entry]) -> Labels | None:
    """The labels in torchvision's `targets` and `classes`, also through a `Subset` or a `ConcatDataset`.

    They go by name, because two sets that have different classes number them differently.
    """
    if hasattr(dataset, "targets") and len(dataset.targets) == len(dataset):
        names = getattr(dataset, "classes", None)
        own = (names[int(target)] if names and target else target for target in map(_scalar, dataset.targets))
        return Labels.from_values(own, are_declared=bool(names))
    if not isinstance(dataset, Subset | ConcatDataset):
        return None
    targets: list[tuple[int, str]] = []
    for row in range(len(entries)):
        inner, index = _innermost(dataset, row)
        try:
            if (number := int(inner.targets[index])) != inner.targets[index] or number < 0:
                return None
            targets.append((number, label_name(inner.classes[number] if hasattr(inner, "classes") else number) or ""))
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
    compared = entries[:: 1 + len(entries) // ITEMS_LOOKED_AT]
    if any(entry.item().label not in (None, str(targets[entry.row][0])) for entry in compared):
        return None  # The items have been given other labels, as by a `target_transform`.
    return Labels.in_order((name for _, name in targets), list(dict.fromkeys(name for _, name in sorted(set(targets)))))


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    if isinstance(dataset, Subset):
        return _innermost(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))  # type: ignore[arg-type]
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _innermost(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index
