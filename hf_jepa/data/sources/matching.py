"""The one join by names: of the rows of a table to files, and of masks to pictures."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

from ..formats import has_media_suffix
from ..table import SampleTable
from .source import split_named

Parts = tuple[str, ...]
Hints = Collection[str | None]
Words = tuple[str, ...]

MASK_WORD = r"masks?|labels?|ann|anns|annots?|annotations?|segmentations?|segs?|trimaps?|gt|ground[ _-]?truths?"
IMAGE_WORD = r"images?|imgs?|photos?|pictures?|pics|rgb|inputs?"
MAX_SEARCHED_BY_PARTS = 300_000  # files; any stray table would otherwise slow the start
MAX_WORDS = 16  # of a name
RAREST_FORM = 0.1  # Fewer names than this share with the same prefix and suffix fit only by chance.


def folded(name: str) -> str:
    """Normalise a name, so that neither its case nor the encoding of its accents and spaces matters."""
    return unicodedata.normalize("NFKC", name).casefold()


def stem(name: str) -> str:
    return name.rpartition(".")[0] if has_media_suffix(name, videos_too=True) else name


class FileIndex:
    """Relative paths of files, which can be looked up in another case, by their last parts, or by a shared part."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.row_of = {name: row for row, name in enumerate(names)}

    def match(self, table: SampleTable, folder: str = "") -> list[list[int]]:
        """For each row of `table`, the files that fit its id best: none, one, or several.

        A row's class, split and span may break a tie. The table lies in `folder`, which ends in "/".
        """
        cells = [str(id) for id in table.columns["id"]]
        exact = [self.row_of.get(folder + cell) for cell in cells]
        if None not in exact:
            return [[row] for row in exact if row is not None]
        # The row of a missing file must not go to a namesake: one with its own row, or one beyond the table's folder.
        taken, hints = set(exact), list(zip(table.all_labels(), table.columns["split"], strict=True))
        within = folder if any(name.startswith(folder) for name in self.names) else ""

        def find(cell: str, own_hints: Hints, is_renamed: bool) -> list[int]:
            scope = "" if cell.startswith("../") else within
            rows = [row for row in self._namesakes(cell, is_renamed) if self.names[row].startswith(scope)]
            return [row for row in self._closest(rows, _parts(folder + cell), own_hints) if row not in taken]

        for is_renamed in (False, True):  # Folders are taken to have been renamed only if nothing else fits.
            found = [
                find(cell, own_hints, is_renamed) if row is None else [row]
                for cell, row, own_hints in zip(cells, exact, hints, strict=True)
            ]
            if any(found):  # A spreadsheet drops the zeros before some ids.
                return [
                    own
                    or [
                        row
                        for row in self._by_number.get(cell, ())
                        if row not in taken and self.names[row].startswith(within)
                    ]
                    for cell, own in zip(cells, found, strict=True)
                ]
        if len(self.names) > MAX_SEARCHED_BY_PARTS:
            return found
        rows = [row for row, name in enumerate(self.names) if name.startswith(within)]
        found = [[rows[index] for index in own] for own in _by_shared_part(cells, [self.names[row] for row in rows])]
        named = [
            [row for row in own if is_named_for(self.names[row], span)]
            for own, span in zip(found, table.columns["span"], strict=True)
        ]
        return [
            self._closest(own_named or own, _parts(folder + cell), own_hints)
            for cell, own, own_named, own_hints in zip(cells, found, named, hints, strict=True)
        ]

    def _namesakes(self, cell: str, is_renamed: bool) -> list[int]:
        """The files whose paths share the longest ending with `cell`, suffixes aside."""
        parts = _parts(cell)
        for depth in range(len(parts), 0, -1):
            rows = self._by_tail.get((*parts[-depth:-1], stem(parts[-1])), [])
            # `cat/0.png` is not `dog/0.png`, but `/old/photos/0.png` may be `images/0.png`.
            folder = parts[-depth - 1] if depth < len(parts) else None
            if folder and (not is_renamed or folder in self._folders or split_named(folder)):
                rows = [row for row in rows if len(self._paths[row]) == depth]
            if rows:
                return rows
        return []

    def _closest(self, rows: list[int], parts: Parts, hints: Hints) -> list[int]:
        if len(rows) < 2:
            return rows
        hinted = {split_named(hint) or folded(hint) for hint in hints if hint}

        def closeness(row: int) -> tuple[bool, int, bool]:
            path = self._paths[row]
            return path == parts, len(hinted & self._meanings(path[:-1])), path[-1] == parts[-1]

        best = max(map(closeness, rows))
        return [row for row in rows if closeness(row) == best]

    @staticmethod
    @lru_cache(maxsize=100_000)
    def _meanings(folders: Parts) -> set[str]:
        return {split_named(folder) or folder for folder in folders}

    @cached_property
    def _paths(self) -> list[Parts]:
        return [_parts(name) or (name,) for name in self.names]

    @cached_property
    def _by_number(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        for row, path in enumerate(self._paths):
            if path[-1].startswith("0") and (name := stem(path[-1])).isdecimal():
                rows.setdefault(name.lstrip("0") or "0", []).append(row)
        return rows

    @cached_property
    def _folders(self) -> set[str]:
        return {folder for path in self._paths for folder in path[:-1]}

    @cached_property
    def _by_tail(self) -> dict[Parts, list[int]]:
        rows: dict[Parts, list[int]] = {}
        for row, path in enumerate(self._paths):
            for start in range(len(path)):
                rows.setdefault((*path[start:-1], stem(path[-1])), []).append(row)
        return rows


def _by_shared_part(cells: Sequence[str], files: Sequence[str]) -> list[list[int]]:
    """For each cell, the files whose names hold its own, or failing that whose names it holds. Half must fit."""
    distinct = list(dict.fromkeys(cells))
    keys, names = ([name_words(path) for path in paths] for paths in (distinct, files))
    if distinct in ([str(row) for row in range(first, first + len(distinct))] for first in (0, 1)):
        # Row numbers would fit by chance, unless each file has one number, and its own.
        numbers = [tuple(filter(str.isdecimal, name)) for name in names]
        if len(set(numbers)) < len(set(names)) or any(len(own) > 1 for own in numbers):
            return [[] for _ in cells]
    pairs = [(cell, file) for file, own in enumerate(_keys_within(names, keys)) for cell in own]
    pairs = pairs or [(cell, file) for cell, own in enumerate(_keys_within(keys, names)) for file in own]
    # `cat/7` is not `dog/img_7.png`.
    known = {word for file in files for word in _folder_words(file)}
    found: dict[str, list[int]] = {}
    for cell, file in pairs:
        if keys[cell] and names[file] and _folder_words(distinct[cell]) & known <= _folder_words(files[file]):
            found.setdefault(distinct[cell], []).append(file)
    return [found.get(cell, []) if 2 * len(found) >= min(len(distinct), len(files)) else [] for cell in cells]


def masks_of_images(images: Sequence[str], masks: Sequence[str]) -> dict[int, list[int]]:
    """The masks of each image that has any. All are paths.

    A mask's name holds that of its image, less what all images' names share. If several images have that name, their
    folders decide, and then a test image comes first.
    """
    keys, folders = [name_words(image) for image in images], [_folder_words(image) for image in images]
    names = [name_words(mask) for mask in masks]
    if not all(candidates := _keys_within(names, keys)):
        shortened = _keys_within(names, _without_shared_ends(keys))
        candidates = [own or other for own, other in zip(candidates, shortened, strict=True)]
    by_place: dict[tuple[Words, frozenset[str]], list[int]] = {}
    for image, place in enumerate(zip(keys, folders, strict=True)):
        by_place.setdefault(place, []).append(image)
    known, found = frozenset().union(*set(folders)), dict[int, list[int]]()
    distances = [(len(words), "test" not in words) for words in folders]
    for mask, own in enumerate(candidates):
        words = _folder_words(masks[mask]) & known
        in_place = by_place.get((keys[own[0]], words)) if own else None  # Thousands of cases may each have a `0.png`.
        fitting = in_place or [image for image in own if words <= folders[image]]
        least = min((distances[image] for image in fitting), default=None)
        nearest = [image for image in fitting if distances[image] == least]
        nearest = [image for image in nearest if _own_stem(images[image]) == _own_stem(masks[mask])] or nearest
        if len(nearest) == 1:
            found.setdefault(nearest[0], []).append(mask)
    return found


def name_words(path: str) -> Words:
    """The words and numbers in a file's name, but for those that say whether it is an image or a mask."""
    return _words(_own_stem(path))[:MAX_WORDS]


def is_named_for(path: str, span: tuple[float, float] | None) -> bool:
    """Whether a video's name ends in the start and end of `span`, which shows that it was cut to that."""
    return span is not None and name_words(path)[-2:] == tuple(f"{seconds:g}" for seconds in span)


def _own_stem(path: str) -> str:
    return stem(path.rpartition("/")[2])


def _words(text: str) -> Words:
    spaced = re.sub(r"(?<=\d)(?=\D)|(?<=\D)(?=\d)|[\W_]+", " ", folded(text))
    return tuple(word.lstrip("0") or "0" for word in re.sub(rf"\b({MASK_WORD}|{IMAGE_WORD})\b", " ", spaced).split())


def _folder_words(path: str) -> frozenset[str]:
    return _words_of_folder(path.rpartition("/")[0])


@lru_cache(maxsize=100_000)
def _words_of_folder(folder: str) -> frozenset[str]:
    return frozenset(split_named(word) or word for word in _words(folder))


def _keys_within(names: Sequence[Words], keys: Sequence[Words]) -> list[list[int]]:
    """For each of `names`, the `keys` that are its longest part. The rest of it is a prefix and a suffix."""
    rows: dict[Words, list[int]] = {}
    for row, key in enumerate(keys):
        rows.setdefault(key, []).append(row)
    lengths = sorted({len(key) for key in rows if key}, reverse=True)

    def readings(name: Words) -> list[tuple[Words, tuple[Words, Words]]]:
        if name in rows:
            return [(name, ((), ()))]
        for length in lengths:
            starts = [start for start in range(len(name) - length + 1) if name[start : start + length] in rows]
            if starts:
                return [(name[start : start + length], (name[:start], name[start + length :])) for start in starts]
        return []

    def form(ends: tuple[Words, Words]) -> tuple[Words, ...]:
        return tuple(tuple("#" if word.isdecimal() else word for word in end) for end in ends)

    # `7_2` may be the second of 7 or the seventh of 2. The reading whose ends most names share is the right one.
    options = list(map(readings, names))
    ends_seen = Counter(ends for own in options for _, ends in own)
    chosen = [max(own, key=lambda reading: ends_seen[reading[1]], default=None) for own in options]
    forms_seen = Counter(form(reading[1]) for reading in chosen if reading)
    least = min(len(names), max(2, RAREST_FORM * min(len(names), len(keys))))
    return [
        rows[reading[0]] if reading and (not any(reading[1]) or forms_seen[form(reading[1])] >= least) else []
        for reading in chosen
    ]


def _without_shared_ends(keys: list[Words]) -> list[Words]:
    """Take off the words with which all of `keys` end or begin. The names of splits count as one word."""
    for end, rest in ((-1, slice(-1)), (0, slice(1, None))):
        while all(len(key) > 1 for key in keys) and len({bool(split_named(key[end])) or key[end] for key in keys}) == 1:
            if keys[0][end].isdecimal() and len(set(keys)) == 1:
                break
            keys = [key[rest] for key in keys]
    return keys


def as_on_disk(root: Path, names: Sequence[str]) -> list[str]:
    """Give `names` the case that they have below `root`, because a list from Windows or macOS may have another."""

    @cache
    def spellings(folder: Path) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for entry in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else ():  # noqa: PTH112, PTH208
            found.setdefault(folded(entry), []).append(entry)
        return found

    def respelt(name: str) -> str:
        parts: list[str] = []
        for part in Path(name).parts:
            found = spellings(root.joinpath(*parts)).get(folded(part), [])
            parts.append(found[0] if len(found) == 1 else part)
        return Path(*parts).as_posix()

    return [name if "://" in name or os.path.lexists(root / name) else respelt(name) for name in names]


def _parts(path: str) -> Parts:
    return tuple(part for part in folded(path).replace("\\", "/").split("/") if part not in ("", ".", ".."))
