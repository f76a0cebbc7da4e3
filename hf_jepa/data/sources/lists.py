"""Lists of files or URLs, with their labels, spans and captions."""

import os
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import HoldsVideos, UsageError
from ..formats import has_image_suffix, has_media_suffix, has_video_suffix
from ..image_set import Labels
from ..settings import DataSettings
from .annotations import CAPTION_NAMES, Annotations, class_name, merged_rows
from .columns import LABEL_NAMES, find_column, media_names, names_only_videos, plain_name
from .files import FileImages, FileVideos, files_root, is_url
from .source import Source
from .splits import TRAIN, divide_by_column
from .tables import Table, read_table

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
SNIFFED_ROWS = 100


def open_list(path: Path, settings: DataSettings) -> Source:
    """Open a list of files. Paths are relative to `data.root`, or else to the list. A `split` column divides it."""
    root = files_root(settings, path.parent)
    headings = {*media_names(settings), plain_name(settings.image_column or "image")}
    headings |= set(CAPTION_NAMES if settings.reads_captions else ())
    is_sample = partial(_names_a_sample, root if settings.is_video else None)
    table = read_table(path, lambda cell: plain_name(cell) in headings, is_sample, partial(_is_one_path, root))
    table = _with_spaced_labels(table, is_sample)
    if not any(table.values()):
        raise UsageError(f"{path} lists no files.")
    if settings.reads_captions and not settings.is_video and _lists_videos(table, settings):
        raise HoldsVideos(f"{path} lists videos. Pass --data.media video.")
    file_column = _file_column(table, settings, path, is_sample)
    images = (FileVideos if settings.is_video else FileImages)(root, [_tidy_path(cell) for cell in table[file_column]])

    label_column = find_column(table, settings.label_column, LABEL_NAMES, "label_column")
    annotations = Annotations.find(table, settings)
    if label_column is None and list(table) == ["1", "2"]:
        other = "2" if file_column == "1" else "1"
        label_column, annotations = (None, Annotations((other,))) if settings.reads_captions else (other, annotations)
    group_column = find_column(table, settings.group_column, (), "group_column")
    images.labels, images.groups = (
        Labels.from_values(map(class_name, table[column])) if column else None
        for column in (label_column, group_column)
    )
    annotations.attach(images, table)

    skipped = Counter({"rows with no file": images.files.count("")})
    split_column = find_column(table, None, ("split",), "split")
    named = table[split_column] if split_column else [TRAIN] * len(images)
    named = [split if file else ... for file, split in zip(images.files, named, strict=True)]
    if images.descriptions and not settings.relevance:  # A relevance matrix needs the rows unmerged.
        is_left = merged_rows(images, list(zip(images.files, map(str, named), strict=True)))
        named = [split if stays else ... for split, stays in zip(named, is_left, strict=True)]
    return Source(divide_by_column(images, named, skipped), f"a local list of {settings.noun}", skipped=skipped)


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
    column = named or find_column(with_files or table, None, media_names(settings), "image_column")
    if column is None and len(with_files or table) == 1:
        [column] = with_files or table
    if column is None:
        raise UsageError(f"{path}: name the column of files with --data.image_column. It has {', '.join(table)}.")
    return column


def _tidy_path(cell: Any) -> str:
    text = "" if cell is None else str(cell).strip()
    return text if is_url(text) else text.replace("\\", "/").removeprefix("./").rstrip("/")
