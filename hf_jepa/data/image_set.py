"""What every source looks like to the rest of the package. Its images may be moving ones."""

import hashlib
import itertools
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

UNLABELLED = -1


class Item(NamedTuple):
    id: str | int  # how the user knows the image: its path below the source, or its row number
    label: str | None
    fetch: Callable[[], Any]  # the image as it is stored: anything that `decode` takes, or a video
    span: tuple[float, float] | None = None  # the seconds of a video that are meant, if not all


def label_name(value: Any) -> str | None:
    """One name for 3, 3.0 and "3", and for an accent however it is encoded. None is no label."""
    if isinstance(value, float) and (value.is_integer() or value != value):
        value = int(value) if value == value else None
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None


@dataclass(frozen=True)
class Labels:
    ids: np.ndarray  # (images,), indices into `names`, or UNLABELLED
    names: Sequence[str]

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> "Labels | None":
        """Number the distinct values in order, whole numbers by size. None when there is no label at all."""
        values = list(values)
        name_of = {value: label_name(value) for value in set(values)}
        distinct = {name for name in name_of.values() if name is not None}
        if not distinct:
            return None
        names = sorted(distinct, key=lambda name: (len(name) if name.isdecimal() else np.inf, name))
        number: dict[str | None, int] = {name: index for index, name in enumerate(names)}
        return cls(np.array([number.get(name_of[value], UNLABELLED) for value in values], dtype=np.int64), names)

    def name(self, index: int) -> str | None:
        return None if self.ids[index] == UNLABELLED else self.names[self.ids[index]]


class ImageSet(ABC):
    """Images that can be read in any order. Instances are pickled for loader workers."""

    labels: Labels | None = None
    groups: Labels | None = None  # from `data.group_column`

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> Any: ...

    def id(self, index: int) -> str | int:
        return index

    def item(self, index: int) -> Item:
        return Item(self.id(index), self.labels.name(index) if self.labels else None, partial(self.fetch, index))

    def fingerprint(self) -> str:
        """Changes with the images' number, ids or labels, but not when they move to another disk."""
        digest = hashlib.sha256(ascii([self.id(index) for index in range(len(self))]).encode())
        if self.labels:
            digest.update(self.labels.ids.astype("<i8").tobytes())
        return digest.hexdigest()


class Subset(ImageSet):
    def __init__(self, whole: ImageSet, rows: Sequence[int] | np.ndarray) -> None:
        self.whole = whole
        self.rows = np.asarray(rows, dtype=np.int64)
        self.labels, self.groups = (
            column and Labels(column.ids[self.rows], column.names) for column in (whole.labels, whole.groups)
        )

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, index: int) -> Any:
        return self.whole.fetch(int(self.rows[index]))

    def id(self, index: int) -> str | int:
        return self.whole.id(int(self.rows[index]))


class Joined(ImageSet):
    """Named sets one after another. Their classes and groups are matched by name."""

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

    def _locate(self, index: int) -> tuple[str, ImageSet, int]:
        number = bisect_right(self.starts, index) - 1
        return *self.parts[number], index - self.starts[number]

    def _joined(self, columns: list[Labels | None]) -> Labels | None:
        return Labels.from_values(
            column.name(index) if column else None
            for column, (_, part) in zip(columns, self.parts, strict=True)
            for index in range(len(part))
        )
