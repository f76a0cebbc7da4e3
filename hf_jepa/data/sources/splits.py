"""Inferring splits and classes from the names of folders, tables and shards. An image's own name is never used."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..image_set import ImageSet, Labels, Subset, label_name
from .source import Split

TRAIN = "train"
HELD_OUT = ("validation", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SYSTEM_FILES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    ".ds_store",
    "@eadir",
    "$recycle.bin",
    "system volume information",
}

NAMED_SPLITS = 5

NOT_IMAGES = "files that are not images"
VIDEOS = "videos"
IN_HIDDEN_FOLDERS = "hidden folders"
OUTSIDE_SPLITS = "files outside the splits"
REPEATED = "files that are given twice"


def split_named(name: str) -> str | None:
    """The standard split that `name` means, or None. It also knows `val2017`, `test_images` and `Training Set`."""
    return SPLIT_WORDS.get(re.sub(r"[ _-]?(\d{4}|images?|imgs?|data|set)$", "", name.lower()))


def split_in_cell(cell: Any) -> str | None:
    """The split that a table's cell names: a standard one whatever marks surround it, or else the cell's own text."""
    name = label_name(cell)
    return name and (split_named(re.sub(r"^[\W_]+|[\W_]+$", "", unicodedata.normalize("NFKC", name))) or name)


def unknown_splits(names: Iterable[str]) -> list[str]:
    """A note on the splits that a run does not use unasked. One of them may be a misspelling."""
    if not (unknown := [name for name in names if not split_named(name)]):
        return []
    return [
        f"Splits named {', '.join(map(repr, unknown[:NAMED_SPLITS]))} are not train, validation or test, so they are "
        "trained or scored on only if --data.split or --data.eval_split names them."
    ]


def is_system_file(name: str) -> bool:
    return name.startswith("._") or name.lower() in SYSTEM_FILES


def divide_by_folders(images: ImageSet, paths: Sequence[str], skipped: Counter[str]) -> dict[str, Split]:
    """Splits by the top folders of `paths`, and classes by the next, unless `images` has labels of its own."""
    folders = _unwrapped([path.rpartition("/")[0] for path in paths])
    split_of = _splits_of_folders({folder.partition("/")[0] for folder in set(folders)})
    rows: dict[str | None, list[int]] = {}
    for row, folder in enumerate(folders):
        rows.setdefault(split_of[folder.partition("/")[0]][0], []).append(row)
    skipped[OUTSIDE_SPLITS] += len(rows.get(None, ()))

    splits: dict[str, Split] = {}
    for name, members in rows.items():
        if name is not None:
            split = splits[name] = Subset(images, members)
            if not (split.labels and (split.labels.ids >= 0).any()):
                inner = (
                    folders[row].partition("/")[2] if split_of[folders[row].partition("/")[0]][1] else folders[row]
                    for row in members
                )
                split.labels = Labels.from_values(
                    (folder.partition("/")[0] for folder in _unwrapped(list(inner))), are_declared=True
                )
    return splits


def divide_by_column(images: ImageSet, values: Sequence[Any], skipped: Counter[str]) -> dict[str, Split]:
    """Splits by a `split` column. Rows that are `...` are left out without a count."""
    rows: dict[str, list[int]] = {}
    split_of = {value: split_in_cell(value) for value in set(values)}
    for row, value in enumerate(values):
        if name := value is not ... and split_of[value]:
            rows.setdefault(name, []).append(row)
        elif value is not ...:
            skipped["rows with no split"] += 1
    return {name: Subset(images, members) for name, members in rows.items()}


def looks_held_out(images: ImageSet) -> str | None:
    """A folder or file above one of `images` whose name suggests that it was not meant for training."""
    places = {
        part
        for folder in {str(images.id(index)).rpartition("/")[0] for index in range(len(images))}
        for part in folder.split("/")
    }
    return min(
        (
            place
            for place in places
            if any(SPLIT_WORDS.get(word) in HELD_OUT for word in re.findall("[a-z]+", place.lower()))
        ),
        default=None,
    )


def _splits_of_folders(tops: set[str]) -> dict[str, tuple[str | None, bool]]:
    """For each top folder ("" for loose files): its split, and whether it is a split's folder or a class's."""
    named = {top: split for top in tops if (split := split_named(top))}
    if set(named.values()) == {TRAIN} and tops - set(named) - {""}:
        named = {}  # Beside `bus` and `car`, and with no test split, `train` is a class.
    rest = None if TRAIN in named.values() else TRAIN
    return {top: (named[top], True) if top in named else (rest, False) for top in tops}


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


def splits_of_files(paths: Sequence[str]) -> dict[str, str | None]:
    """The split that each table or shard is named for, by a folder above it or by its own name.

    `train-0001.tar` always counts. `imagenet-train-0001.tar` counts only if all the names hold such a word, or
    both a training and a held-out one are among them, because `test_tubes.tar` need not be a split.
    """
    strict, loose = {}, {}
    for path in paths:
        *folders, name = path.split("/")
        words = [word for word in re.findall(r"[^\W\d_]+", name.partition(".")[0].lower()) if word != "of"]
        by_folder = next(filter(None, map(split_named, folders)), None)
        strict[path] = by_folder or (split_named(words[0]) if len(words) == 1 else None)
        mentioned = set(filter(None, map(split_named, re.findall(r"[^\W\d_]+", name))))
        loose[path] = strict[path] or (mentioned.pop() if len(mentioned) == 1 else None)
    return loose if (TRAIN in loose.values() and set(loose.values()) & set(HELD_OUT)) or all(loose.values()) else strict
