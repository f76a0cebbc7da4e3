"""Finding the file that a table's cell means, when it is not spelt as the file's path."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from functools import cache, cached_property, lru_cache
from pathlib import Path

from ..formats import has_media_suffix
from .splits import split_named

Parts = tuple[str, ...]
Hints = Collection[str | None]


def folded(name: str) -> str:
    """Normalise a name, so that neither its case nor the encoding of its accents and spaces matters."""
    return unicodedata.normalize("NFKC", name).casefold()


def stem(name: str) -> str:
    return name.rpartition(".")[0] if has_media_suffix(name, videos_too=True) else name


class FileIndex:
    """Relative paths of files, which can be looked up in another case, by their last parts, or by their stem."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.row_of = {name: row for row, name in enumerate(names)}

    def match(self, cells: Sequence[str], hints: Sequence[Hints] = (), folder: str = "") -> list[list[int]]:
        """For each of a table's `cells`, the rows of the files that fit it best: none, one, or several.

        A cell's `hints`, such as its split and class, may break a tie. The table lies in `folder`, which ends in "/".
        """
        exact = [self.row_of.get(folder + cell) for cell in cells]
        if None not in exact:
            return [[row] for row in exact if row is not None]
        # The row of a missing file must not go to a namesake: one with its own row, or one beyond the table's folder.
        taken = set(exact)
        within = folder if any(name.startswith(folder) for name in self.names) else ""

        def find(cell: str, own_hints: Hints, is_renamed: bool) -> list[int]:
            scope = "" if cell.startswith("../") else within
            rows = [row for row in self._namesakes(cell, is_renamed) if self.names[row].startswith(scope)]
            return [row for row in self._closest(rows, _parts(folder + cell), own_hints) if row not in taken]

        for is_renamed in (False, True):  # Folders are taken to have been renamed only if nothing else fits.
            found = [
                find(cell, own_hints, is_renamed) if row is None else [row]
                for cell, row, own_hints in zip(cells, exact, hints or [()] * len(cells), strict=True)
            ]
            if any(found):
                break
        return found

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
    def _folders(self) -> set[str]:
        return {folder for path in self._paths for folder in path[:-1]}

    @cached_property
    def _by_tail(self) -> dict[Parts, list[int]]:
        rows: dict[Parts, list[int]] = {}
        for row, path in enumerate(self._paths):
            for start in range(len(path)):
                rows.setdefault((*path[start:-1], stem(path[-1])), []).append(row)
        return rows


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
