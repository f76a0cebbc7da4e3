"""A folder with captions or spans: in tables, or in a text file beside each sample."""

import os
from collections import Counter
from pathlib import Path

from ...common.errors import HoldsVideos, UsageError
from ...common.text_files import read_text
from ..image_set import Description, ImageSet, Item, Labels
from ..settings import DataSettings
from ..streams import InMemoryImages
from .annotations import in_text_file
from .files import files_root, is_url
from .lists import open_list
from .source import Source, Split
from .splits import HELD_OUT, TRAIN, divide_by_folders, splits_of_files

UNLISTED = "images that no list names"


def open_described(
    root: Path, files: ImageSet, names: list[str], tables: list[str], settings: DataSettings
) -> tuple[Source, list[str]] | None:
    """Open the `tables` that have captions or spans. Return the source and their names, or None if there are none.

    Where a table does not say, a row's split and label are those of its file's folders.
    """
    opened = {table: source for table in tables if (source := _with_descriptions(root / table, settings))}
    if not opened:
        return None
    by_folder = _by_folder(files, names)
    spellings = _spellings(by_folder)
    named_splits, listed = splits_of_files(list(opened)), set()
    rows: dict[str, list[tuple[Item, str | None]]] = {}  # by split, each with its group
    for table, source in opened.items():
        for split, images in source.splits.items():
            assert isinstance(images, ImageSet)
            for row, item in enumerate(images.items()):
                path = listed_path(root, table, str(item.id), settings)
                file = spellings.get(path) or (None if (root / path).exists() else spellings.get(f"/{item.id}"))
                folder_split, found = by_folder[file] if file else (TRAIN, item)
                listed.add(file or path)
                own_split = split if split != TRAIN else named_splits[table] or folder_split
                item = item._replace(id=file or path, label=item.label or found.label, fetch=found.fetch)
                rows.setdefault(own_split, []).append((item, images.groups.name(row) if images.groups else None))

    without_a_table = set(HELD_OUT) - rows.keys()  # Their labels can still be scored.
    for file, (split, item) in by_folder.items():
        if split in without_a_table and file not in listed:
            rows.setdefault(split, []).append((item, None))
            listed.add(file)
    skipped = sum((source.skipped for source in opened.values()), Counter({UNLISTED: unlisted_count(names, listed)}))
    splits = {name: _held(members) for name, members in rows.items()}
    return Source(splits, f"a local {settings.media} folder", skipped=skipped), list(opened)


def listed_path(root: Path, table: str, cell: str, settings: DataSettings) -> str:
    """The path in a table's `cell`, made relative to `root`."""
    is_plain = not (settings.root or "/" in table or cell.startswith("/") or "./" in cell or "//" in cell)
    if is_plain or is_url(cell):  # `relpath` would take most of the time that a long list needs.
        return cell
    return os.path.relpath(files_root(settings, (root / table).parent) / cell, root).replace(os.sep, "/")


def unlisted_count(files: list[str], listed: set[str]) -> int:
    """Count the files not in `listed`. A video may be listed without its suffix, or as the folder of its chunks."""
    return sum(listed.isdisjoint((name, name.rpartition(".")[0], name.rpartition("/")[0])) for name in files)


def caption_files(samples: list[str], others: list[str]) -> dict[str, str]:
    """Map each sample to its caption file: `a.txt` beside `a.jpg`, or beside the folder of frames `a`."""
    texts = {name[:-4]: name for name in others if name.lower().endswith(".txt")}
    found = {name: texts.get(name) or texts.get(name.rpartition(".")[0]) for name in samples}
    return {name: text for name, text in found.items() if text}


def read_captions(root: Path, file: str | None) -> Description:
    return in_text_file(read_text(root / file) if file else "")


def _with_descriptions(table: Path, settings: DataSettings) -> Source | None:
    try:
        source = open_list(table, settings, search=False)
    except UsageError as error:
        if isinstance(error, HoldsVideos) or table.stem.lower() in ("metadata", "captions"):
            raise
        return None  # some other table
    sets = [split for split in source.splits.values() if isinstance(split, ImageSet)]
    is_described = any(each.description(row) or each.span(row) for each in sets for row in range(len(each)))
    return source if is_described else None


def _by_folder(files: ImageSet, names: list[str]) -> dict[str, tuple[str, Item]]:
    """Each file's split, and its item with its folder's label."""
    return {
        str(item.id): (name, item)
        for name, split in divide_by_folders(files, names, Counter()).items()
        if isinstance(split, ImageSet)
        for item in split.items()
    }


def _spellings(files: dict[str, tuple[str, Item]]) -> dict[str, str]:
    """Map each way to name a file to the file: its path, or "/" and its name if unique; each also with no suffix."""
    found: dict[str, set[str]] = {}
    for file in files:
        for spelling in (file, "/" + file.rpartition("/")[2]):
            for key in {spelling, spelling.rpartition(".")[0] or spelling}:
                found.setdefault(key, set()).add(file)
    return {key: min(each) for key, each in found.items() if len(each) == 1} | {file: file for file in files}


def _held(rows: list[tuple[Item, str | None]]) -> Split:
    images = InMemoryImages([item for item, _ in rows])
    images.groups = Labels.from_values(group for _, group in rows)
    return images
