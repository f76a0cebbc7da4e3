"""Data sets handed over in Python: those of `datasets`, of torch, or any sequence of images."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from ...common.errors import UsageError
from ..image_set import Description, ImageSet, Item, Labels, Span, label_name
from ..settings import DataSettings
from ..streams import Fetched, Stream
from ..video.frames import is_frame
from .annotations import Annotations, captions_in
from .columns import LABEL_NAMES, find_column, media_names
from .hf_datasets import splits_of
from .source import Source, Split

MAX_ITEMS_READ_FOR_LABELS = 10_000


def open_python_dataset(dataset: Any, settings: DataSettings) -> Source:
    import datasets
    from torch.utils.data import IterableDataset

    if isinstance(
        dataset, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict
    ):
        splits: dict[str, Split] = splits_of(dataset, settings)
    elif isinstance(dataset, IterableDataset):
        splits = {"train": Stream([partial(_items, dataset, settings)])}
    elif hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, str | Mapping):
        splits = {"train": SequenceImages(dataset, settings)}
    else:
        raise UsageError(f"A {type(dataset).__name__} is not a data set. Paths go in the recipe's data.train.")
    return Source(splits, "a local data set", location=f"the {type(dataset).__name__}")


class SequenceImages(ImageSet):
    def __init__(self, dataset: Any, settings: DataSettings) -> None:
        self.dataset = dataset
        self.settings = settings
        self.is_costly_to_describe = not isinstance(dataset, list | tuple)
        if hasattr(dataset, "targets") and len(dataset.targets) == len(dataset):  # as torchvision's have
            names = getattr(dataset, "classes", None)
            self.labels = Labels.from_values(names[target] if names else _scalar(target) for target in dataset.targets)
        elif 0 < len(dataset) <= MAX_ITEMS_READ_FOR_LABELS and any(map(self._label, range(min(len(dataset), 8)))):
            self.labels = Labels.from_values(map(self._label, range(len(dataset))))

    def _label(self, index: int) -> str | None:
        return _parts(self._entry(index), self.settings)[1]

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, index: int) -> Any:
        return _parts(self.dataset[index], self.settings)[0]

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
