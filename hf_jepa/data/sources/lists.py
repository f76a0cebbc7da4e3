"""Lists of files or URLs, with their labels, spans and captions."""

import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import HoldsVideos, UsageError
from ...common.text_files import decode_text
from ..formats import has_image_suffix, has_media_suffix, has_video_suffix
from ..settings import DataSettings
from ..table import SEVERAL, Description, SampleTable
from .columns import (
    CAPTION_NAMES,
    ID_NAMES,
    MASK_NAMES,
    Columns,
    captions_in,
    class_name,
    find_column,
    media_names,
    names_only_videos,
    plain_name,
    without_thousands,
)
from .files import File, Listing, files_root, is_url
from .masks import find_masks
from .matching import FileIndex, as_on_disk, is_named_for, stem
from .source import SPLIT_WORDS, Parts, Source, folder_classes, split_in_cell
from .tables import Cues, Table, read_table

LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
SNIFFED_ROWS, ROWS_LOOKED_FOR = 100, 1000
NAMESAKE_SHARE = 0.9
NAMED_ID = re.compile(r"\w*(video|clip|youtube|image|photo|picture|file)(id|name)")


class ListRows(NamedTuple):
    table: SampleTable  # whose ids are the paths as they are listed
    label_column: str | None
    notes: list[str]  # on the columns that might hold labels


def list_rows(path: Path, source: Source) -> Parts:
    """The rows of a list. Its paths are relative to `data.root`, or else to the list."""
    root = files_root(source.settings, path.parent)
    rows = read_list(path, _read(path), source, lambda: Listing.of_folder(root, source).names)
    source.notes += rows.notes
    table = located(rows.table, path, source)
    return source.note_unknown_splits([one_row_each(with_folder_classes(rows, table, source), path.name, source)])


def read_list(
    path: Path, content: bytes, source: Source, files: Callable[[], Sequence[str]], is_meant: bool = True
) -> ListRows:
    """Read the list at `path`, which may name some of `files`. Only one that `is_meant` has its labels guessed."""
    settings, root = source.settings, files_root(source.settings, path.parent)
    headings = {*media_names(settings), *ID_NAMES, plain_name(settings.image_column or "image")}
    headings |= set(CAPTION_NAMES if settings.reads_captions else ())
    is_sample = partial(_names_a_sample, root if settings.is_video else None)

    def is_heading(cell: str) -> bool:
        return (name := plain_name(cell)) in headings or bool(NAMED_ID.fullmatch(name))

    table = read_table(path, content, Cues(is_heading, is_sample, partial(_is_one_path, root)), source.notes.append)
    if not any(table.values()):
        raise UsageError(f"{path} lists no files.")
    if settings.reads_captions and not settings.is_video and _lists_videos(table, settings):
        raise HoldsVideos(f"{path} lists videos.")
    file_column = _file_column(table, settings, path, is_sample, files)
    paths = [_tidy_path(cell) for cell in table.pop(file_column)]
    if re.fullmatch(r"(?i)(grand )?total:?", paths[-1]):  # a spreadsheet's last row
        paths[-1] = ""
    columns = Columns.find(table, settings, source.notes.append, table.__getitem__)
    if file_column.isdecimal() and all(map(str.isdecimal, table)):
        columns = _with_unnamed_columns(columns, table, settings, is_meant)
    if len(columns.labels) == 1:
        cells = table[columns.labels[0]]
        name_of = {cell: class_name(cell) for cell in set(map(str, cells))}
        table[columns.labels[0]] = [name_of[cell] if isinstance(cell, str) else class_name(cell) for cell in cells]

    masks: list[Any] = [None] * len(paths)
    others = [name for name in table if name not in columns.used]
    if mask_column := find_column(others, None, (plain_name(settings.mask_name or "mask"), *MASK_NAMES), ""):
        masks = [File(root, mask) if has_image_suffix(mask) else None for mask in map(_tidy_path, table[mask_column])]
    used = {name: table[name] for name in columns.used} | without_thousands(table, columns)
    rows = SampleTable.of(
        columns.item(file, File(root, file, settings.is_video), {name: used[name][row] for name in used}, masks[row])
        for row, file in enumerate(paths)
    )
    notes = columns.note_unused(path.name, [name for name in table if name != mask_column or not any(masks)], settings)
    source.notes += [
        f"The column {name} of {path.name} is not used. To divide the samples, write train, validation or test in a "
        "column `split`."
        for name in others
        if re.fullmatch("is(valid|val|test|train)", plain_name(name))
    ]
    return ListRows(rows, next(iter(columns.labels), None), notes)


def with_folder_classes(rows: ListRows, table: SampleTable, source: Source) -> SampleTable:
    """A list that says nothing else of its files takes their classes from the folders in their paths."""
    if rows.label_column or rows.notes or source.settings.reads_captions or table.has("mask"):
        return table
    paths = [getattr(fetch, "path", "") for fetch in table.columns["fetch"]]
    classes = folder_classes(["" if is_url(path) else path for path in paths])
    return table.with_labels(classes, are_declared=True) if len(set(classes) - {""}) > 1 else table


def one_row_each(table: SampleTable, name: str, source: Source) -> SampleTable:
    """Drop the rows with no file, and join those of one sample, which must not be both fitted to and scored on."""
    ids, settings = table.columns["id"], source.settings
    source.skipped["rows with no file"] += len(empty := np.flatnonzero(ids == ""))
    if settings.reads_captions and table.has("description"):
        table = table.without(empty)
        return with_captions_merged(table, table.columns["id"].tolist(), settings)
    if len(set(ids)) == len(ids):
        return table.without(empty)
    samples = list(zip(ids, table.columns["span"], strict=True))
    labels: dict[Hashable, dict[str | None, None]] = {}
    for sample, label in zip(samples, table.all_labels(), strict=True):
        labels.setdefault(sample, {})[label if sample[0] else None] = None
    are_declared = bool(table.labels and table.labels.are_declared)
    table = table.with_labels((SEVERAL.join(filter(None, labels[sample])) for sample in samples), are_declared)
    if repeats := sum(count - 1 for (file, _), count in Counter(samples).items() if file):
        source.repeats += [
            f"{repeats:,} rows of {name} repeat an earlier row's file, which then counts more than once."
        ]
    return table.without(empty)


def with_captions_merged(table: SampleTable, keys: Sequence[Hashable], settings: DataSettings) -> SampleTable:
    """Merge the captions of rows with the same key, span and split into the first, unless a matrix counts the rows."""
    if settings.relevance:
        return table
    descriptions, merged = table.columns["description"].tolist(), []
    first_rows: dict[Hashable, int] = {}
    for row, (own, *rest) in enumerate(
        zip(descriptions, keys, table.columns["span"], table.columns["split"], strict=True)
    ):
        # An empty row stays, to be reported.
        if own.captions and (first := first_rows.setdefault((own.verb, own.nouns, *rest), row)) != row:
            descriptions[first] = own._replace(
                captions=tuple(dict.fromkeys(descriptions[first].captions + own.captions))
            )
            merged.append(row)
    return table.with_columns(description=descriptions).without(merged)


def join(table: SampleTable, index: FileIndex, name: Path, folder: str = "") -> list[int | None]:
    """The file in `index` of each row of the list `name`, or None. The list lies in `folder`, which ends in "/"."""
    matches = index.match(table, folder)
    for id, files in zip(table.columns["id"], matches, strict=True):
        if len(files) > 1:
            raise UsageError(
                f"{name}: {id} could be {index.names[files[0]]} or {index.names[files[1]]}. Write each file's whole "
                "path, or give the list as the data, with the folder that its paths start from as --data.root."
            )
    return [files[0] if files else None for files in matches]


def with_files(table: SampleTable, fetchers: Sequence[Any]) -> SampleTable:
    """Give rows the files that they were joined to. One that is named for its row's span is already cut to that."""
    fetchers = [found or own for found, own in zip(fetchers, table.columns["fetch"], strict=True)]
    spans = zip(fetchers, table.columns["span"], strict=True)
    kept = [None if span and is_named_for(getattr(fetch, "file", ""), span) else span for fetch, span in spans]
    return table.with_columns(fetch=fetchers, span=kept)


def read_sentences(path: Path, settings: DataSettings, note: Callable[[str], object]) -> list[Description]:
    """Read one `Description` for each line of a `.txt` file, or for each caption in a table."""
    if path.suffix.lower() == ".txt":
        rows = [Description(captions_in([line])) for line in decode_text(_read(path), path, note).split("\n")]
    else:
        headings = {*CAPTION_NAMES, plain_name(settings.caption_column or "text")}
        table = read_table(path, _read(path), Cues(lambda cell: plain_name(cell) in headings), note)
        if not (columns := Columns.of_captions(table, settings)).captions:
            raise UsageError(f"{path} has no `text` column. Name one with --data.caption_column, or give a .txt file.")
        records = (dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True))
        rows = [description for record in records if (description := columns.description(record))]
    if not (sentences := [row._replace(captions=(caption,)) for row in rows for caption in row.captions]):
        raise UsageError(f"{path} holds no sentences.")
    return sentences


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def located(table: SampleTable, path: Path, source: Source) -> SampleTable:
    """Find the files of a list that spells them otherwise.

    Other folders are searched only if no file is in place. Otherwise a missing file might be taken for a namesake.
    """
    settings, root = source.settings, files_root(source.settings, path.parent)
    if source.known_samples and source.known_samples.are_meant:
        if not (in_data := _among_known_samples(table, source)):
            raise UsageError(f"Most ids in {path}, such as {table.columns['id'][0]}, are not among those of data.root.")
        return in_data
    local = [row for row, id in enumerate(table.columns["id"]) if id and not is_url(id)]
    looked_for = local[:: 1 + len(local) // ROWS_LOOKED_FOR]
    if all(map(_exists, table.columns["fetch"][looked_for])):
        return with_files(table, table.columns["fetch"].tolist()) if table.has("span") else table
    table = with_files(
        table, [File(root, name, settings.is_video) for name in as_on_disk(root, table.columns["id"].tolist())]
    )
    if any(map(_exists, table.columns["fetch"][looked_for])):
        return table

    in_data = _among_known_samples(table, source)
    if in_data and not any(has_media_suffix(id, videos_too=True) for id in table.columns["id"]):
        return in_data  # Row numbers would fit the names of some files by chance.
    listing = Listing.of_folder(root, source)
    names = [name for name in listing.names if has_media_suffix(name, settings.is_video)]
    names = sorted(set(names) - find_masks(names, root.joinpath))
    if settings.is_video and settings.frame_folders:
        names = sorted({name.rpartition("/")[0] if has_image_suffix(name) else name for name in names} - {""})
    if in_data and not _has_namesakes(table.take(local), in_data.take(local), names, root, path):
        source.notes.append(f"The files of {path.name} are not beside it, so they are looked up in the data.")
        return in_data
    found = dict(zip(local, join(table.take(local), FileIndex(names), path), strict=True))
    if matched := {row: names[file] for row, file in found.items() if file is not None}:
        row, name = next(iter(matched.items()))
        source.notes.append(
            f"{len(matched):,} of the {len(local):,} files of {path.name} are found by their names, such as {name} for "
            f"{table.columns['id'][row]}."
        )
    return with_files(table, [File(root, matched[row]) if row in matched else None for row in range(len(table))])


def _among_known_samples(table: SampleTable, source: Source) -> SampleTable | None:
    """Give rows the `source.known_samples` that have their ids. None unless most of the rows have one."""
    if source.known_samples is None:
        return None
    known = source.known_samples.table.columns
    fetchers = dict(zip(zip(map(str, known["id"]), known["span"], strict=True), known["fetch"], strict=True))
    rows = zip(table.columns["id"], table.columns["span"], strict=True)
    found = [fetchers.get((id, span)) or fetchers.get((id, None)) for id, span in rows]
    return with_files(table, found) if 2 * found.count(None) < len(found) else None


def _has_namesakes(table: SampleTable, in_data: SampleTable, names: list[str], root: Path, path: Path) -> bool:
    """Whether other files below `root` fit the list as well as the data does. If that has files too, it raises."""
    own = {os.path.realpath(file) for file in in_data.files() if file}
    matches = FileIndex(names).match(table)
    others = [[names[file] for file in files if os.path.realpath(root / names[file]) not in own] for files in matches]
    if sum(map(bool, others)) < NAMESAKE_SHARE * len(others):
        return False
    for id, file, other in zip(table.columns["id"], in_data.files(), others, strict=True):
        if file and other:
            raise UsageError(f"{path}: {id} could be {file} or {root / other[0]}. Say whose it is with --data.root.")
    return True


def _exists(fetch: File) -> bool:
    try:
        return os.path.lexists(fetch())
    except OSError:  # a cell that is too long for a name
        return False


def _with_unnamed_columns(columns: Columns, table: Table, settings: DataSettings, may_guess: bool) -> Columns:
    """Tell the columns of a list with no header by their cells. `table` lacks the column of files."""
    left = [name for name in table if name not in columns.used]
    split = next((name for name in left if {*map(split_in_cell, table[name])} <= {*SPLIT_WORDS.values()}), None)
    left = [name for name in left if name != split]
    if settings.reads_spans and len(left) > 2:
        for start, end in zip(left, left[1:], strict=False):  # noqa: RUF007
            with suppress(UsageError):  # They hold no times.
                spans = [
                    Columns(start=start, end=end).span({start: a, end: b})
                    for a, b in zip(table[start], table[end], strict=True)
                ]
                if not columns.start and all(span and span[0] < span[1] for span in spans):
                    columns = replace(columns, start=start, end=end)
    left = [name for name in left if name not in columns.used]
    if settings.reads_captions:
        longest = max(left, key=lambda name: sum(map(len, table[name])), default=None)
        return replace(columns, split=split, captions=columns.captions or tuple(filter(None, [longest])))
    # Classes recur, which a count of frames or a row's number seldom does.
    classes = left if len(left) == 1 else [name for name in left if 1 < len(set(table[name])) <= len(table[name]) / 2]
    if columns.labels or settings.ignores_labels or len(classes) != 1 or (len(left) > 1 and not may_guess):
        return replace(columns, split=split)
    return replace(columns, split=split, labels=tuple(classes))


def _lists_videos(table: Table, settings: DataSettings) -> bool:
    columns = [find_column(table, settings.image_column, (), "image_column")] if settings.image_column else table
    cells = [_tidy_path(cell) for column in columns for cell in table[str(column)][:SNIFFED_ROWS]]
    return not any(map(has_image_suffix, cells)) and (any(map(has_video_suffix, cells)) or names_only_videos(table))


def _names_a_sample(frames_root: Path | None, cell: str) -> bool:
    """Whether `cell` names a media file, a URL, or for a video model a folder of frames below `frames_root`."""
    name = _tidy_path(cell)
    if has_media_suffix(name, videos_too=True) or (is_url(cell) and " " not in cell.partition("://")[0]):
        return True
    if frames_root and name:
        with suppress(OSError, ValueError), os.scandir(frames_root / name) as entries:
            # A label may well be the name of a folder too, but of one that holds videos.
            media = [entry.name for entry in entries if entry.is_dir() or has_media_suffix(entry.name, True)]
            return bool(media) and all(map(has_image_suffix, media))
    return False


def _is_one_path(root: Path, line: str) -> bool:
    """Whether the line is a file with a separator in its name, perhaps with a label after a space."""
    if re.search("[,;|]", line):
        with suppress(OSError, ValueError):  # too long for a name
            return any(name and (root / _tidy_path(name)).exists() for name in (line, line.strip().rpartition(" ")[0]))
    return False


def _file_column(
    table: Table,
    settings: DataSettings,
    path: Path,
    is_sample: Callable[[str], bool],
    files: Callable[[], Sequence[str]],
) -> str:
    with_files = [
        name
        for name, cells in table.items()
        if any(isinstance(cell, str) and is_sample(cell.strip()) for cell in cells[:SNIFFED_ROWS])
    ]
    if not (with_files or settings.image_column) and len(table) > 1:
        with_files = _columns_of_stems(table, files())
    candidates = with_files or list(table)
    ids = [plain_name(name) for name in candidates if NAMED_ID.fullmatch(plain_name(name))]
    column = find_column(table, settings.image_column, (), "image_column")
    column = column or find_column(candidates, None, (*media_names(settings), *ID_NAMES[:-1], *ids, "id"), "")
    if column is None and (len(candidates) == 1 or (not with_files and list(table)[:1] == ["1"])):
        column = candidates[0]
    if column is None:
        raise UsageError(f"{path}: name the column of files with --data.image_column. It has {', '.join(table)}.")
    return column


def _columns_of_stems(table: Table, files: Sequence[str]) -> list[str]:
    """The columns whose cells are mostly the names of `files` without their suffixes. Numbers could be by chance."""
    stems = {stem(name.rpartition("/")[2]) for name in files if has_media_suffix(name, videos_too=True)}
    stems = {name for name in stems if not name.isdecimal()}
    sniffed = {
        column: [_tidy_path(cell).rpartition("/")[2] for cell in cells[:SNIFFED_ROWS]]
        for column, cells in table.items()
    }
    return [column for column, cells in sniffed.items() if 2 * sum(cell in stems for cell in cells) > len(cells)]


def _tidy_path(cell: Any) -> str:
    """A cell as a path, without the number of a caption after `#`, or the decimals that a spreadsheet gives an id."""
    text = "" if cell is None else str(cell).strip()
    if is_url(text):
        return text
    if text[-1:].isdecimal():
        text = re.sub(r"(\.[a-zA-Z]\w{2,3})#\d+$|^(\d+)[.,]0{1,2}$", r"\1\2", text)
    return text.replace("\\", "/").removeprefix("./").rstrip("/")
