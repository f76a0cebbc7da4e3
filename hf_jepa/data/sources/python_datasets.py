"""Data sets handed over in Python: those of `datasets`, of torch, or any sequence of images."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...common.errors import UsageError
from ..image_set import Description, ImageSet, Item, Labels, Span, label_name
from ..settings import DataSettings
from ..streams import Fetched, Stream
from ..video.frames import is_frame
from .annotations import Annotations, captions_in
from .columns import LABEL_NAMES, find_column, find_split_column, media_names, unused_columns
from .hf_datasets import splits_of
from .relabelling import with_wanted_labels
from .source import Source, Split
from .splits import TRAIN, divide_by_column, unknown_splits
from .torch_labels import declared_labels, file_of

MAX_ITEMS_READ_FOR_LABELS = 10_000
FIRST_ITEMS = 8


def open_python_dataset(dataset: Any, settings: DataSettings, by_path: bool = False) -> Source:
    """Open a data set, or one image. With `by_path`, a list of paths has those as its ids, in place of row numbers."""
    import datasets
    from torch.utils.data import IterableDataset

    notes: list[str] = []
    location = f"the {type(dataset).__name__}"
    dataset = [dataset] if _is_one_image(dataset, settings) else dataset
    if isinstance(
        dataset, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict
    ):
        splits: dict[str, Split] = splits_of(dataset, settings, notes)
    elif isinstance(dataset, IterableDataset):
        splits = {"train": Stream([partial(_items, dataset, settings)])}
    elif hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, str | Mapping):
        images = SequenceImages(dataset, settings, by_path)
        splits = images.by_split()
        notes += images.label_notes() + unknown_splits(splits)
    else:
        raise UsageError(f"A {type(dataset).__name__} is not a data set. Paths go in the recipe's data.train.")
    return with_wanted_labels(Source(splits, "a local data set", location=location, notes=notes), settings)


def _is_one_image(data: Any, settings: DataSettings) -> bool:
    """Whether `data` is a PIL image, or an array that would otherwise be read as one image for each of its rows."""
    if isinstance(data, np.ndarray | torch.Tensor) and data.dtype != object and not settings.is_video:
        channels = data.shape[0 if isinstance(data, torch.Tensor) else -1] if data.ndim == 3 else None
        return data.ndim == 2 or channels in (1, 3) or (channels == 4 and isinstance(data, np.ndarray))
    return isinstance(data, Image.Image)


class SequenceImages(ImageSet):
    def __init__(self, dataset: Any, settings: DataSettings, by_path: bool) -> None:
        self.dataset = dataset
        self.settings = settings
        self.is_costly_to_describe = not isinstance(dataset, list | tuple)
        self.by_path = by_path and not self.is_costly_to_describe and all(map(self.file, range(len(dataset))))
        if hasattr(dataset, "targets") and len(dataset.targets) == len(dataset):  # as torchvision's have
            names = getattr(dataset, "classes", None)
            targets = map(_scalar, dataset.targets)
            self.labels = Labels.from_values(
                (names[int(target)] if names and target else target for target in targets), are_declared=bool(names)
            )
        else:
            self.labels = declared_labels(dataset, self._label) or self._labels_of_items()

    @property
    def _is_quick_to_read(self) -> bool:
        return not self.is_costly_to_describe or len(self) <= MAX_ITEMS_READ_FOR_LABELS

    def by_split(self) -> dict[str, Split]:
        """Divide dictionaries by their `split` key."""
        first = self._entry(0) if self._is_quick_to_read else None
        if not (isinstance(first, Mapping) and (key := find_split_column(first, self._cells))):
            return {TRAIN: self}
        cells = self._cells(key)
        return {TRAIN: self} if len(set(cells)) == 1 else divide_by_column(self, cells, Counter())

    def _cells(self, key: str) -> list[str]:
        return [_scalar((self._entry(row) or {}).get(key)) or "no split" for row in range(len(self))]

    def label_notes(self) -> list[str]:
        """Say why there are no labels, if the items seem to have some."""
        if self.labels or self.settings.ignores_labels or self.settings.reads_captions:
            return []
        if self._starts_with_labels():
            return [
                f"The labels of more than {MAX_ITEMS_READ_FOR_LABELS:,} items are not read, because each comes with "
                "its decoded image. Give the data set a `targets` list."
            ]
        if isinstance(first := self._entry(0), Mapping):
            others = [key for key in first if _scalar(first[key]) and first[key] is not _parts(first, self.settings)[0]]
            return unused_columns("the data set", others, ("split",), self.settings)
        is_pair = isinstance(first, tuple | list) and len(first) == 2 and not self.settings.is_video
        return ["The second part of each item is not used, because it is not one class."] * is_pair

    def _starts_with_labels(self) -> bool:
        return any(map(self._label, range(min(len(self), FIRST_ITEMS))))

    def _labels_of_items(self) -> Labels | None:
        is_worth_reading = len(self) <= MAX_ITEMS_READ_FOR_LABELS and self._starts_with_labels()
        return Labels.from_values(map(self._label, range(len(self)))) if is_worth_reading else None

    def _label(self, index: int) -> str | None:
        return _parts(self._entry(index), self.settings)[1]

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, index: int) -> Any:
        return _parts(self.dataset[index], self.settings)[0]

    def id(self, index: int) -> str | int:
        return str(self.file(index)) if self.by_path else index

    def file(self, index: int) -> str | None:
        stored = (
            file_of(self.dataset, index) if self.is_costly_to_describe else _parts(self._entry(index), self.settings)[0]
        )
        return os.fsdecode(stored) if isinstance(stored, str | os.PathLike) else None

    def span(self, index: int) -> Span | None:
        return _span(self._entry(index), self.settings) if self.settings.is_video and self.settings.spans else None

    def description(self, index: int) -> Description | None:
        return _description(self._entry(index), self.settings) if self.settings.reads_captions else None

    def _entry(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception:  # It is counted and reported when its image is read.
            return None


def _items(dataset: Any, settings: DataSettings) -> Iterator[Item]:
    for number, entry in enumerate(dataset):
        image, label = _parts(entry, settings)
        yield Item(number, label, Fetched(image), _span(entry, settings), _description(entry, settings))


def _span(entry: Any, settings: DataSettings) -> Span | None:
    return Annotations.find(entry, settings).span(entry) if isinstance(entry, Mapping) else None


def _description(entry: Any, settings: DataSettings) -> Description | None:
    """The captions of a dictionary entry, or of an (image, captions) pair."""
    if isinstance(entry, Mapping):
        return Annotations.find(entry, settings).description(entry)
    return Description(captions_in(entry[1])) if _is_captioned_pair(entry, settings) else None


def _is_captioned_pair(entry: Any, settings: DataSettings) -> bool:
    is_pair = isinstance(entry, tuple | list) and len(entry) > 1
    return settings.reads_captions and is_pair and isinstance(entry[1], str | list | tuple)


def _parts(entry: Any, settings: DataSettings) -> tuple[Any, str | None]:
    """The image and label of an image, a pair or a dictionary."""
    if isinstance(entry, Mapping):
        image = find_column(
            entry, settings.image_column, (*media_names(settings), "pixelvalues", "pixelvaluesvideos"), "image_column"
        )
        if image is None:
            raise UsageError(f"No key holds {settings.noun}. Name one of {', '.join(entry)} with data.image_column.")
        return entry[image], _scalar(entry.get(find_column(entry, settings.label_column, LABEL_NAMES, "label_column")))
    if _is_captioned_pair(entry, settings):
        return entry[0], None
    if settings.is_video and isinstance(entry, tuple | list) and all(map(is_frame, entry)):
        return list(entry), None  # the frames of one video
    if isinstance(entry, tuple | list):
        return entry[0], _scalar(entry[1]) if len(entry) > 1 else None
    return entry, None


def _scalar(label: Any) -> str | None:
    """The label as a class name, or None for a mask, a box or anything else that is not one class."""
    if getattr(label, "shape", None) == ():
        label = label.item()
    return label_name(label) if isinstance(label, str | int | float) else None
