"""The interface that every data source gives to the rest of the package. An "image" here may also be a video."""

import hashlib
import itertools
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

UNLABELLED = -1
SEVERAL = " ;; "  # joins the labels of a sample that several rows of a table label differently


Span = tuple[float, float]  # seconds; the end is infinite where it is the video's own


class Description(NamedTuple):
    """A sample's captions, and the verb and noun classes that grade how relevant other captions are to it."""

    captions: tuple[str, ...]
    verb: str | None = None
    nouns: frozenset[str] = frozenset()


class Item(NamedTuple):
    """A sample before it is decoded. It is passed on whole, so a new kind of target needs only one more field."""

    id: str | int  # how the user knows the image: its path below the source, or its row number
    label: str | None
    fetch: Callable[[], Any]  # the image as it is stored: anything that `decode` takes, or a video
    span: Span | None = None  # the part of a video that is meant, if not all
    description: Description | None = None  # only where captions were asked for
    mask: Callable[[], Any] | None = None  # fetches its segmentation mask, as that is stored

    @property
    def name(self) -> str:
        """The item's name in messages. Unlike the id, it tells the spans of one video apart."""
        if self.span is None:
            return str(self.id)
        start, end = self.span
        return f"{self.id} from {start:.2f}{f' to {end:.2f}' if end < np.inf else ''} s"

    @property
    def captions(self) -> tuple[str, ...]:
        return self.description.captions if self.description else ()


def label_name(value: Any) -> str | None:
    """Normalise a label to text, so that 3, 3.0 and "3" match, as do all encodings of an accent. None is no label."""
    if isinstance(value, float) and (value.is_integer() or value != value):
        value = int(value) if value == value else None
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None


@dataclass(frozen=True)
class Labels:
    ids: np.ndarray  # (images,), indices into `names`, or UNLABELLED
    names: Sequence[str]
    are_declared: bool = False  # as classes, by folders or a list of names, and not read from cells

    @classmethod
    def from_values(cls, values: Iterable[Any], are_declared: bool = False) -> "Labels | None":
        """Give the distinct values class ids in sorted order, whole numbers by size. None if there are no labels."""
        values = list(values)
        name_of = {value: label_name(value) for value in set(values)}
        distinct = {name for name in name_of.values() if name is not None}
        if not distinct:
            return None
        names = sorted(distinct, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))
        number: dict[str | None, int] = {name: index for index, name in enumerate(names)}
        ids = np.array([number.get(name_of[value], UNLABELLED) for value in values], dtype=np.int64)
        return cls(ids, names, are_declared)

    def name(self, index: int) -> str | None:
        return None if self.ids[index] == UNLABELLED else self.names[self.ids[index]]


class ImageSet(ABC):
    """Images that can be read in any order. Instances are pickled for loader workers."""

    labels: Labels | None = None
    groups: Labels | None = None  # from `data.group_column`
    spans: Sequence[Span | None] | None = None
    descriptions: Sequence[Description] | None = None
    masks: Sequence[Callable[[], Any] | None] | None = None
    is_costly_to_describe = False  # A caption comes only with its decoded image, so they are never all read at once.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> Any: ...

    def id(self, index: int) -> str | int:
        return index

    def file(self, index: int) -> str | None:
        """The sample's path or URL, if it is a file of its own. It shows where two sets overlap."""
        return None

    def label(self, index: int) -> str | None:
        return self.labels.name(index) if self.labels else None

    def span(self, index: int) -> Span | None:
        return self.spans[index] if self.spans else None

    def description(self, index: int) -> Description | None:
        return self.descriptions[index] if self.descriptions else None

    def mask(self, index: int) -> Callable[[], Any] | None:
        return self.masks[index] if self.masks else None

    @property
    def has_masks(self) -> bool:
        return any(map(self.mask, range(len(self))))

    def item(self, index: int) -> Item:
        fetch = partial(self.fetch, index)
        return Item(
            self.id(index), self.label(index), fetch, self.span(index), self.description(index), self.mask(index)
        )

    def items(self) -> Iterator[Item]:
        return map(self.item, range(len(self)))

    def fingerprint(self, with_annotations: bool) -> str:
        """A hash of the images' number, ids, labels, spans and captions. Moving the files does not change it."""
        digest = hashlib.sha256(ascii([self.id(index) for index in range(len(self))]).encode())
        if self.labels:
            digest.update(self.labels.ids.astype("<i8").tobytes())
        for index in range(len(self)) if with_annotations and not self.is_costly_to_describe else ():
            if span := self.span(index):
                digest.update(ascii(span).encode())
            if description := self.description(index):
                digest.update(ascii(description.captions).encode())
        return digest.hexdigest()


class Subset(ImageSet):
    def __init__(self, whole: ImageSet, rows: Sequence[int] | np.ndarray) -> None:
        self.whole = whole
        self.rows = np.asarray(rows, dtype=np.int64)
        self.is_costly_to_describe = whole.is_costly_to_describe
        self.labels, self.groups = (
            column and replace(column, ids=column.ids[self.rows]) for column in (whole.labels, whole.groups)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, index: int) -> Any:
        return self.whole.fetch(int(self.rows[index]))

    def id(self, index: int) -> str | int:
        return self.whole.id(int(self.rows[index]))

    def file(self, index: int) -> str | None:
        return self.whole.file(int(self.rows[index]))

    def span(self, index: int) -> Span | None:
        return self.whole.span(int(self.rows[index]))

    def description(self, index: int) -> Description | None:
        return super().description(index) or self.whole.description(int(self.rows[index]))

    def mask(self, index: int) -> Callable[[], Any] | None:
        return super().mask(index) or self.whole.mask(int(self.rows[index]))

    def item(self, index: int) -> Item:
        item = self.whole.item(int(self.rows[index]))
        return item._replace(
            id=self.id(index),
            label=self.label(index),
            fetch=partial(self.fetch, index),
            description=super().description(index) or item.description,
            mask=super().mask(index) or item.mask,
        )


class Joined(ImageSet):
    """The concatenation of several named image sets. Their classes and groups are matched by name."""

    def __init__(self, parts: Sequence[tuple[str, ImageSet]]) -> None:
        self.parts = parts
        self.starts = [0, *itertools.accumulate(len(part) for _, part in parts)]
        self.labels = self._joined([part.labels for _, part in parts])
        self.groups = self._joined([part.groups for _, part in parts])

    @classmethod
    def of(cls, parts: Sequence[tuple[str, ImageSet]]) -> ImageSet:
        return parts[0][1] if len(parts) == 1 else cls(parts)

    def __len__(self) -> int:
        return self.starts[-1]

    def fetch(self, index: int) -> Any:
        _, part, inner = self._locate(index)
        return part.fetch(inner)

    def id(self, index: int) -> str:
        name, part, inner = self._locate(index)
        return f"{name}/{part.id(inner)}"

    def file(self, index: int) -> str | None:
        _, part, inner = self._locate(index)
        return part.file(inner)

    def span(self, index: int) -> Span | None:
        _, part, inner = self._locate(index)
        return part.span(inner)

    def description(self, index: int) -> Description | None:
        _, part, inner = self._locate(index)
        return part.description(inner)

    def mask(self, index: int) -> Callable[[], Any] | None:
        _, part, inner = self._locate(index)
        return super().mask(index) or part.mask(inner)

    def item(self, index: int) -> Item:
        _, part, inner = self._locate(index)
        return part.item(inner)._replace(id=self.id(index), label=self.label(index), mask=self.mask(index))

    def _locate(self, index: int) -> tuple[str, ImageSet, int]:
        number = bisect_right(self.starts, index) - 1
        return *self.parts[number], index - self.starts[number]

    def _joined(self, columns: list[Labels | None]) -> Labels | None:
        names = (
            column.name(index) if column else None
            for column, (_, part) in zip(columns, self.parts, strict=True)
            for index in range(len(part))
        )
        return Labels.from_values(names, all(column.are_declared for column in columns if column))
