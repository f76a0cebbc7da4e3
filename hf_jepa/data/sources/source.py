"""`Source`, the rows at one location, and the splits and classes that its folders and files are named for."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...common.errors import UsageError
from ..settings import DataSettings
from ..streams import Stream
from ..table import TRAIN, SampleTable, label_name

HELD_OUT = ("validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# Only a list or a cell is held out under these names. A folder may be a class.
OTHER_HELD_OUT_WORDS = dict.fromkeys(("dev", "eval", "evaluation", "holdout", "heldout"), "validation")
NAMED_SPLITS = 5
NOT_IMAGES = "files that are not images"
VIDEOS = "videos"
OUTSIDE_SPLITS = "files outside the splits"
REPEATED = "files that are given twice"

Split = SampleTable | Stream
Parts = list[Split]
Listings = dict[Hashable, Any]  # what has been listed, so that no folder, archive or data set is listed twice
Listed = TypeVar("Listed")


class MissingColumn(UsageError):
    """The column that the key `data.{setting}` names is not in a source."""

    def __init__(self, message: str, setting: str = "", has_columns: bool = True) -> None:
        super().__init__(message)
        self.setting, self.has_columns = setting, has_columns


class KnownSamples(NamedTuple):
    """The samples of other data, which a list may name by their ids."""

    table: SampleTable
    are_meant: bool  # whether the user has said so. Otherwise a list's own files come first.


@dataclass
class Source:
    """What was found at one location. The function that lists its rows fills in what it skips and does not use."""

    location: str  # as the user gave it
    settings: DataSettings
    listings: Listings
    public_name: str = ""  # for the model card, so never a local path
    known_samples: KnownSamples | None = None
    hub_id: str | None = None
    splits: dict[str, Split] = field(default_factory=dict)
    default_split: str = TRAIN
    skipped: Counter[str] = field(default_factory=Counter)  # by what they are, such as "files that are not images"
    notes: list[str] = field(default_factory=list)  # sentences for the user, mostly on what is not used and why
    label_error: MissingColumn | None = None  # if it lacks `data.label_column`, which may be meant for another source
    is_iterable: bool = False
    is_as_asked: bool = False  # The user named its files, so a lone split is the one to train on, whatever its name.
    lost_annotations: list[str] = field(default_factory=list)  # notes on those that should label its images
    repeats: list[str] = field(default_factory=list)  # notes on its lists that name a sample twice
    opened_from: list[tuple[Path, Sequence[str]]] = field(default_factory=list)  # folders, with the files in them

    def listed(self, key: Hashable, make: Callable[[], Listed]) -> Listed:
        if key not in self.listings:
            self.listings[key] = make()
        return self.listings[key]

    def find(self, *names: str) -> Split | None:
        """The first split that has one of `names`, in any spelling."""
        by_meaning = {split_named(name) or name: split for name, split in self.splits.items()} | self.splits
        if self.default_split != TRAIN:
            by_meaning[TRAIN] = self.splits[self.default_split]
        return next((by_meaning[key] for name in names for key in (name, split_named(name)) if key in by_meaning), None)

    def split(self, *names: str, advice: str = "Name one with --data.split.") -> Split:
        """Like `find`, for a split that must be there."""
        if (split := self.find(*names)) is None:
            raise UsageError(f"{self.location} has no {names[0]} split. It has {', '.join(self.splits)}. {advice}")
        return split

    @property
    def tables(self) -> list[SampleTable]:
        """The splits that are not streams."""
        return [split for split in self.splits.values() if isinstance(split, SampleTable)]

    @property
    def all_notes(self) -> list[str]:
        return list(dict.fromkeys([*self.notes, *self.lost_annotations, *self.repeats]))

    @property
    def skip_notes(self) -> list[str]:
        """A line on what was skipped, if anything was."""
        counts = "; ".join(f"{what}: {count:,}" for what, count in self.skipped.items() if count)
        return [f"Skipped in {self.location}: {counts}"] if counts else []

    def files(self) -> Iterator[str]:
        """Yield every file that the source reads: those that it was opened from, and those that its tables name."""
        yield from (f"{root}/{name}" for root, names in self.opened_from for name in names)
        for table in self.tables:
            yield from filter(None, table.files())

    def divide(self, parts: Parts) -> dict[str, Split]:
        """Sort the rows of `parts` into the splits that they name."""
        pieces: dict[str, list[Any]] = {}
        for part in parts:
            if isinstance(part, Stream):
                pieces.setdefault(part.split, []).append(part)
                continue
            names = dict.fromkeys(column := part.columns["split"])
            for name in names:
                rows = part if len(names) == 1 else part.take(np.flatnonzero(column == name))
                if name:
                    pieces.setdefault(name, []).append(rows)
                else:
                    self.skipped["rows with no split"] += len(rows)
        return {name: own[0] if len(own) == 1 else SampleTable.joined(own) for name, own in pieces.items()}

    def rewrite_labels(self, rewrite: Callable[[str], str | None] | None) -> None:
        """Give every label another form, or with None take them all off."""
        for name, split in self.splits.items():
            if isinstance(split, Stream):
                self.splits[name] = split.with_labels_rewritten(rewrite)
            elif split.labels and rewrite:
                labels, written = split.labels, dict[str | None, str | None]()
                with suppress(*([UsageError] if labels.are_declared else [])):  # A folder's name need not be a label.
                    written = {label: rewrite(label) for label in labels.names}
                self.splits[name] = split.with_labels(map(written.get, split.all_labels()), labels.are_declared)
            else:
                self.splits[name] = replace(split, labels=None)

    def drop_repeats(self) -> None:
        """Keep one row of each sample that a list names several times, as it does to give one tag in each row."""
        for name, split in self.splits.items() if self.repeats else ():
            if isinstance(split, SampleTable):
                first_rows: dict[Hashable, int] = {}
                for row, sample in enumerate(zip(split.columns["id"], split.columns["span"], strict=True)):
                    first_rows.setdefault(sample, row)
                self.splits[name] = split.take(list(first_rows.values()))
        self.repeats = []

    def note_unknown_splits(self, parts: Parts) -> Parts:
        """Point out the splits in a column that a run does not use unasked. One of them may be a misspelling."""
        names = (
            name for part in parts if isinstance(part, SampleTable) for name in dict.fromkeys(part.columns["split"])
        )
        if unknown := [name for name in dict.fromkeys(names) if name and not _split_of_list(name)]:
            self.notes.append(
                f"Splits named {', '.join(map(repr, unknown[:NAMED_SPLITS]))} are not train, validation or test, so "
                "they are trained or scored on only if --data.split or --data.eval_split names them."
            )
        return parts


def in_split(table: SampleTable, split: str | None) -> SampleTable:
    return table.with_columns(split=[split] * len(table))


def split_named(name: str) -> str | None:
    """The standard split that `name` means, or None. It also knows `val2017`, `test_images` and `Training Set`."""
    return SPLIT_WORDS.get(re.sub(r"[ _-]?(\d{4}|images?|imgs?|data|set)$", "", name.lower()))


def split_in_cell(cell: Any) -> str | None:
    """The split that a table's cell names: a standard one whatever marks surround it, or else the cell's own text."""
    name = label_name(cell)
    return name and (split_named(re.sub(r"^[\W_]+|[\W_]+$", "", unicodedata.normalize("NFKC", name))) or name)


def splits_of_files(paths: Sequence[str]) -> dict[str, str | None]:
    """The split that each list, table or shard is named for, by a folder above it or by its own name.

    `train-0001.tar` and `trainlist01.txt` always count. `imagenet-train-0001.tar` counts only if all the names hold
    such a word, or both a training and a held-out one are among them, because `test_tubes.tar` need not be a split.
    """
    strict, loose = {}, {}
    for path in paths:
        *folders, name = path.split("/")
        words = [word for word in re.findall(r"[^\W\d_]+", name.partition(".")[0].lower()) if word != "of"]
        word = re.sub("(list|files|ids|split)$", "", "".join(words))
        by_folder = next(filter(None, map(split_named, folders)), None)
        strict[path] = by_folder or (_split_of_list(word) if len(words) <= 2 else None)
        others = (word for word in re.findall(r"[^\W\d_]+", name) if word.lower() not in OTHER_HELD_OUT_WORDS)
        mentioned = set(filter(None, map(_split_of_list, others)))
        loose[path] = strict[path] or (mentioned.pop() if len(mentioned) == 1 else None)
    return loose if (TRAIN in loose.values() and set(loose.values()) & set(HELD_OUT)) or all(loose.values()) else strict


def _split_of_list(word: str) -> str | None:
    return split_named(word) or OTHER_HELD_OUT_WORDS.get(word.lower().removesuffix("images"))


def divide_by_folders(table: SampleTable) -> list[tuple[np.ndarray, SampleTable]]:
    """Splits by the top folders of the ids, each with its row numbers. An image's own name is never used.

    A split with no labels of its own takes its next folders as classes. Rows outside all splits have the split None.
    """
    folders = _unwrapped([id.rpartition("/")[0] for id in table.columns["id"]])
    tops = {folder: folder.partition("/")[0] for folder in set(folders)}
    named = {top: split for top in set(tops.values()) if (split := split_named(top))}
    if set(named.values()) == {TRAIN} and set(tops.values()) - set(named) - {""}:
        named = {}  # Beside `bus` and `car`, and with no test split, `train` is a class.
    rest = None if TRAIN in named.values() else TRAIN
    splits = np.array([named.get(tops[folder], rest) for folder in folders], dtype=object)
    inner = {folder: folder.partition("/")[2] if top in named else folder for folder, top in tops.items()}
    parts = []
    for split in dict.fromkeys(splits):
        part = in_split(table.take(rows := np.flatnonzero(splits == split)), split)
        if not part.class_names():
            part = part.with_labels(_first_folders([inner[folders[row]] for row in rows]), are_declared=True)
        parts.append((rows, part))
    return parts


def folder_classes(paths: Sequence[str]) -> list[str]:
    """The class folder in each of `paths`: the first in which they differ, other than one that is named for a split."""
    folders = [path.rpartition("/")[0] for path in paths]
    plain = {folder: "/".join(part for part in folder.split("/") if not split_named(part)) for folder in set(folders)}
    return _first_folders([plain[folder].lstrip("/") for folder in folders])


def looks_held_out(table: SampleTable) -> str | None:
    """A folder or file above one of the samples whose name suggests that it was not meant for training."""
    places = {
        part for folder in {str(id).rpartition("/")[0] for id in table.columns["id"]} for part in folder.split("/")
    }
    words = {place: re.findall("[a-z]+", place.lower()) for place in places}
    return min((place for place in places if set(map(SPLIT_WORDS.get, words[place])) & set(HELD_OUT)), default=None)


def _first_folders(folders: list[str]) -> list[str]:
    return [folder.partition("/")[0] for folder in _unwrapped(folders)]


def _unwrapped(folders: list[str]) -> list[str]:
    """Strip the leading folders that all paths share, such as the single top folder of most archives."""
    inner = {folder: folder for folder in set(folders)}
    # A stray file beside the wrapper must not hide the splits inside it.
    strays = {""} if any(split_named(part) == TRAIN for folder in inner for part in folder.split("/")) else set()
    while len(tops := {folder.partition("/")[0] for folder in inner.values()} - strays) == 1:
        if split_named(tops.pop()) or not any("/" in folder for folder in inner.values()):
            break
        inner = {original: folder.partition("/")[2] for original, folder in inner.items()}
    return [inner[folder] for folder in folders]
