"""The sample table: a row for each image or video. Every source lists such rows, and all else is a function of them."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

TRAIN = "train"
UNLABELLED = -1
SEVERAL = " ;; "  # joins the labels of a sample that several rows of a table label differently
Span = tuple[float, float]  # seconds; the end is infinite where it is the video's own
Rows = Sequence[int] | np.ndarray


class Description(NamedTuple):
    """A sample's captions, and the verb and noun classes that grade how relevant other captions are to it."""

    captions: tuple[str, ...]
    verb: str | None = None
    nouns: frozenset[str] = frozenset()


class Item(NamedTuple):
    """A row: a sample before it is decoded. It is passed on whole, so a new kind of target is one more field."""

    id: str | int  # how the user knows the sample: its path below the source, or its row number
    label: str | None
    # Gives the sample as it is stored: anything that `decode` takes, or a video. It is pickled for loader workers.
    # If the sample is a file of its own, this has its path or URL as `file`.
    fetch: Callable[[], Any]
    span: Span | None = None  # the part of a video that is meant, if not all
    description: Description | None = None  # only where captions were asked for
    mask: Callable[[], Any] | None = None  # fetches its segmentation mask, as that is stored
    group: str | None = None  # from `data.group_column`; `groups_of` finds the others
    split: str | None = TRAIN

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


COLUMNS = [name for name in Item._fields if name != "label"]


@dataclass(frozen=True)
class Fetched:
    """An `Item.fetch` that returns data already in memory, or raises the error from fetching it."""

    stored: Any

    @property
    def size(self) -> int:
        if hasattr(self.stored, "getbands"):  # a PIL image
            return 4 * self.stored.width * self.stored.height
        return len(self.stored) if isinstance(self.stored, bytes) else getattr(self.stored, "nbytes", 0)

    def __call__(self) -> Any:
        if isinstance(self.stored, Exception):
            raise self.stored
        return self.stored


def label_name(value: Any) -> str | None:
    """Normalise a label to text, so that 3, 3.0 and "3" match, as do all encodings of an accent. None is no label."""
    if isinstance(value, float) and (value.is_integer() or value != value):
        value = int(value) if value == value else None
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None


@dataclass(frozen=True)
class Labels:
    ids: np.ndarray  # (rows,), indices into `names`, or UNLABELLED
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
        return replace(cls.in_order(map(name_of.get, values), names), are_declared=are_declared)

    @classmethod
    def in_order(cls, labels: Iterable[str | None], names: Sequence[str]) -> "Labels":
        """The labels of a source that declares its classes."""
        number: dict[str | None, int] = {name: index for index, name in enumerate(names)}
        return cls(np.array([number.get(label, UNLABELLED) for label in labels], dtype=np.int64), names, True)


@dataclass(frozen=True, eq=False)
class SampleTable:
    """Samples that can be read in any order. It is kept by columns, since it may have millions of rows."""

    columns: dict[str, np.ndarray]  # an array of objects for each of `COLUMNS`
    labels: Labels | None = None
    # A torch data set gives a caption only with its decoded image. Then `fetch.described` adds it to one row at a time.
    is_costly_to_describe: bool = False

    @classmethod
    def of(cls, rows: Iterable[Item], class_names: Sequence[str] | None = None) -> "SampleTable":
        """`class_names` gives the classes and their order, if the source declares them."""
        rows = list(rows)
        table = cls({name: _objects(getattr(row, name) for row in rows) for name in COLUMNS})
        labels = (row.label for row in rows)
        return replace(
            table, labels=Labels.in_order(labels, class_names) if class_names else Labels.from_values(labels)
        )

    @classmethod
    def of_files(cls, ids: Sequence[str | int], fetchers: Iterable[Callable[[], Any]]) -> "SampleTable":
        """A quicker `of`, for rows that have nothing else."""
        defaults = {
            name: np.broadcast_to(np.array(Item._field_defaults.get(name), object), len(ids)) for name in COLUMNS
        }
        return cls(defaults).with_columns(id=ids, fetch=fetchers)

    @classmethod
    def joined(cls, tables: Sequence["SampleTable"], names: Sequence[str] = ()) -> "SampleTable":
        """All rows of `tables`, whose classes are matched by name. If there are several, `names` go before the ids."""
        if len(tables) == 1:
            return tables[0]
        whole = cls({name: np.concatenate([table.columns[name] for table in tables]) for name in COLUMNS})
        if names:
            whole = whole.with_columns(
                id=(f"{name}/{id}" for name, table in zip(names, tables, strict=True) for id in table.columns["id"])
            )
        are_declared = all(table.labels.are_declared for table in tables if table.labels)
        return whole.with_labels((label for table in tables for label in table.all_labels()), are_declared)

    def __len__(self) -> int:
        return len(self.columns["id"])

    def take(self, rows: Rows) -> "SampleTable":
        """The table of the given row numbers, in their order."""
        rows = np.asarray(rows, dtype=np.int64)
        labels = self.labels and replace(self.labels, ids=self.labels.ids[rows])
        return replace(self, columns={name: column[rows] for name, column in self.columns.items()}, labels=labels)

    def without(self, rows: Rows) -> "SampleTable":
        return self.take(np.setdiff1d(np.arange(len(self)), rows)) if len(rows) else self

    def with_columns(self, **columns: Iterable[Any]) -> "SampleTable":
        return replace(self, columns=self.columns | {name: _objects(values) for name, values in columns.items()})

    def with_labels(self, labels: Iterable[Any], are_declared: bool = False) -> "SampleTable":
        return replace(self, labels=Labels.from_values(labels, are_declared))

    def item(self, row: int) -> Item:
        item = Item(label=self.label(row), **{name: column[row] for name, column in self.columns.items()})
        return item.fetch.described(item) if self.is_costly_to_describe else item  # type: ignore[attr-defined]

    def items(self) -> Iterator[Item]:
        return map(self.item, range(len(self)))

    def label(self, row: int) -> str | None:
        labels = self.labels
        return None if labels is None or labels.ids[row] == UNLABELLED else labels.names[labels.ids[row]]

    def all_labels(self) -> list[str | None]:
        return _objects([*self.labels.names, None])[self.labels.ids].tolist() if self.labels else [None] * len(self)

    def names(self) -> list[str]:
        """Each row's `Item.name`."""
        if self.is_costly_to_describe and self.has("span"):
            return [item.name for item in self.items()]
        return [
            Item(id, None, bytes, span).name for id, span in zip(self.columns["id"], self.columns["span"], strict=True)
        ]

    def files(self) -> list[str | None]:
        """The path or URL of each sample that is a file of its own. They show where two tables overlap."""
        return [getattr(fetch, "file", None) for fetch in self.columns["fetch"]]

    def has(self, column: str) -> bool:
        """Whether any row has a value in a column such as `mask` or `span`."""
        if self.is_costly_to_describe and column in ("span", "description"):
            return any(getattr(self.item(row), column) for row in range(0, len(self), 1 + len(self) // 64))
        return any(self.columns[column])

    @property
    def has_captions(self) -> bool:
        if self.is_costly_to_describe:
            return any(self.item(row).captions for row in range(0, len(self), 1 + len(self) // 64))
        return any(each and each.captions for each in self.columns["description"])

    def class_names(self) -> set[str]:
        """The labels that occur."""
        labels = self.labels
        return {labels.names[label] for label in np.unique(labels.ids) if label != UNLABELLED} if labels else set()

    def labelled_rows(self) -> np.ndarray:
        return np.flatnonzero(self.labels.ids != UNLABELLED if self.labels else ())

    def fingerprint(self) -> str:
        """A hash of the rows' ids, labels, spans and captions. Moving the files does not change it."""
        digest = hashlib.sha256(ascii(self.columns["id"].tolist()).encode())
        if self.labels:
            digest.update(self.labels.ids.astype("<i8").tobytes())
        for span, description in zip(self.columns["span"], self.columns["description"], strict=True):
            if span:
                digest.update(ascii(span).encode())
            if description:
                digest.update(ascii(description.captions).encode())
        return digest.hexdigest()


def _objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, dtype=object)
