"""Lists of files or URLs, with their labels, spans and captions."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import HoldsVideos, UsageError
from ..formats import has_image_suffix, has_media_suffix, has_video_suffix
from ..image_set import SEVERAL, Labels
from ..settings import DataSettings
from .annotations import CAPTION_NAMES, Annotations, class_name, merged_rows
from .columns import (
    ID_NAMES,
    LABEL_NAMES,
    MASK_NAMES,
    find_column,
    find_split_column,
    flag_columns,
    media_names,
    names_only_videos,
    plain_name,
    tags_in,
    unused_columns,
)
from .files import FileImages, FileVideos, fetch_file, files_root, is_url
from .listed_paths import locate
from .source import Source
from .splits import TRAIN, divide_by_column, split_in_cell, unknown_splits
from .tables import Table, read_table

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
SNIFFED_ROWS = 100


@dataclass(frozen=True)
class ListedFiles:
    """The rows of a list, with each one's split."""

    images: FileImages
    splits: list[str | None]
    label_column: str | None
    notes: list[str]


def open_list(path: Path, settings: DataSettings, search: bool = True) -> Source:
    """Open a list of files. Paths are relative to `data.root`, or else to the list. A `split` column divides it.

    With `search`, files that are not where the list says are looked for.
    """
    rows = read_list(path, settings)
    images = rows.images
    notes = rows.notes + (locate(images, rows.splits, path.name, settings) if search else [])
    skipped = Counter({"rows with no file": images.files.count("")})
    named = [split if file else ... for file, split in zip(images.files, rows.splits, strict=True)]
    if not images.descriptions:
        repeats = _join_repeated_rows(images)
        if not settings.has_classes:  # A row for each tag is one sample, which must not be both fitted and scored.
            firsts = {(images.files[row], images.span(row), named[row]): row for row in reversed(range(len(images)))}
            kept = set(firsts.values())
            named = [split if row in kept else ... for row, split in enumerate(named)]
        elif repeats:
            notes.append(
                f"{repeats:,} rows of {path.name} repeat an earlier row's file, which then counts more than once."
            )
    elif not settings.relevance:  # A relevance matrix needs the rows unmerged.
        is_left = merged_rows(images, list(zip(images.files, map(str, named), strict=True)))
        named = [split if stays else ... for split, stays in zip(named, is_left, strict=True)]
    splits = divide_by_column(images, named, skipped)
    return Source(splits, f"a local list of {settings.noun}", skipped=skipped, notes=notes + unknown_splits(splits))


def read_list(path: Path, settings: DataSettings, content: bytes | None = None) -> ListedFiles:
    """Read the rows of the list at `path`. `content` is the file's, if it is already read."""
    root = files_root(settings, path.parent)
    headings = {*media_names(settings), *ID_NAMES, plain_name(settings.image_column or "image")}
    headings |= set(CAPTION_NAMES if settings.reads_captions else ())
    is_sample = partial(_names_a_sample, root if settings.is_video else None)
    table = read_table(path, lambda cell: plain_name(cell) in headings, is_sample, partial(_is_one_path, root), content)
    table = _with_spaced_labels(table, is_sample)
    if not any(table.values()):
        raise UsageError(f"{path} lists no files.")
    if settings.reads_captions and not settings.is_video and _lists_videos(table, settings):
        raise HoldsVideos(f"{path} lists videos. Pass --data.media video.")
    file_column = _file_column(table, settings, path, is_sample)
    images = (FileVideos if settings.is_video else FileImages)(root, [_tidy_path(cell) for cell in table[file_column]])

    if flags := flag_columns(table, settings):
        rows = zip(*map(table.__getitem__, flags), strict=True)
        table = table | {str(settings.label_column): [tags_in(dict(zip(flags, row, strict=True))) for row in rows]}
    label_column = find_column(table, settings.label_column, LABEL_NAMES, "label_column")
    annotations = Annotations.find(table, settings)
    if label_column is None and list(table) == ["1", "2"] and (settings.reads_captions or not settings.ignores_labels):
        other = "2" if file_column == "1" else "1"
        label_column, annotations = (None, Annotations((other,))) if settings.reads_captions else (other, annotations)
    group_column = find_column(table, settings.group_column, (), "group_column")
    images.labels, images.groups = (
        Labels.from_values(map(class_name, table[column])) if column else None
        for column in (label_column, group_column)
    )
    annotations.attach(images, table)
    if (mask_column := find_column(table, None, MASK_NAMES, "")) and mask_column not in (file_column, label_column):
        paths = map(_tidy_path, table[mask_column])
        images.masks = [partial(fetch_file, path, root) if has_image_suffix(path) else None for path in paths]

    split_column = find_split_column(table, table.__getitem__)
    cells = (
        ["" if cell is None else str(cell) for cell in table[split_column]] if split_column else [TRAIN] * len(images)
    )
    split_of = {cell: split_in_cell(cell) for cell in set(cells)}
    used = (file_column, split_column, group_column, *annotations.columns)
    notes = [] if label_column else unused_columns(path.name, table, used, settings)
    return ListedFiles(images, [split_of[cell] for cell in cells], label_column, notes)


def _join_repeated_rows(images: FileImages) -> int:
    """Give each row all the labels that its sample has in any row, and count the rows that repeat a sample."""
    if len(set(images.files)) == len(images):
        return 0
    samples = [(file, images.span(row)) for row, file in enumerate(images.files)]
    labels: dict[Any, dict[str | None, None]] = {}
    for row, sample in enumerate(samples):
        labels.setdefault(sample, {})[images.label(row) if sample[0] else None] = None
    images.labels = Labels.from_values(SEVERAL.join(filter(None, labels[sample])) for sample in samples)
    return sum(count - 1 for (file, _), count in Counter(samples).items() if file)


def _lists_videos(table: Table, settings: DataSettings) -> bool:
    columns = [find_column(table, settings.image_column, (), "image_column")] if settings.image_column else table
    cells = [str(cell).strip() for column in columns for cell in table[str(column)][:SNIFFED_ROWS]]
    return not any(map(has_image_suffix, cells)) and (any(map(has_video_suffix, cells)) or names_only_videos(table))


def _names_a_sample(frames_root: Path | None, cell: str) -> bool:
    """Whether `cell` names a media file, a URL, or for a video model a folder of frames below `frames_root`."""
    if has_media_suffix(cell, videos_too=True) or (is_url(cell) and " " not in cell.partition("://")[0]):
        return True
    if frames_root and (name := _tidy_path(cell)):
        with suppress(OSError, ValueError), os.scandir(frames_root / name) as entries:
            # A label may well be the name of a folder too, but of one that holds videos.
            kinds = {
                has_image_suffix(entry.name)
                for entry in entries
                if entry.is_dir() or has_media_suffix(entry.name, True)
            }
            return kinds == {True}
    return False


def _is_one_path(root: Path, line: str) -> bool:
    """Whether the line is a file with a separator in its name, perhaps with a label after a space."""
    if re.search("[,;|]", line):
        with suppress(OSError, ValueError):  # too long for a name
            return any(name and (root / _tidy_path(name)).exists() for name in (line, line.strip().rpartition(" ")[0]))
    return False


def _with_spaced_labels(table: Table, is_sample: Callable[[str], bool]) -> Table:
    """Reads lines of `path label`, the form of ImageNet's lists."""
    if list(table) != ["1"] or any(has_media_suffix(cell, videos_too=True) for cell in table["1"]):
        return table
    if any(is_sample(cell) and not is_url(cell) for cell in table["1"][:SNIFFED_ROWS]):  # folders with spaces
        return table
    halves = [cell.rsplit(maxsplit=1) for cell in table["1"]]
    if not all(len(half) == 2 for half in halves):
        return table
    return {"1": [half[0] for half in halves], "2": [half[1] for half in halves]}


def _file_column(table: Table, settings: DataSettings, path: Path, is_sample: Callable[[str], bool]) -> str:
    named = find_column(table, settings.image_column, (), "image_column")
    with_files = [
        name
        for name, cells in table.items()
        if any(isinstance(cell, str) and is_sample(cell.strip()) for cell in cells[:SNIFFED_ROWS])
    ]
    column = named or find_column(with_files or table, None, (*media_names(settings), *ID_NAMES), "image_column")
    if column is None and len(with_files or table) == 1:
        [column] = with_files or table
    if column is None:
        raise UsageError(f"{path}: name the column of files with --data.image_column. It has {', '.join(table)}.")
    return column


def _tidy_path(cell: Any) -> str:
    text = "" if cell is None else str(cell).strip()
    return text if is_url(text) else text.replace("\\", "/").removeprefix("./").rstrip("/")
