"""Opening a path, glob, URL, Hub id or Python data set as a source."""

import glob
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import HoldsVideos, UsageError
from ..formats import ARCHIVE_SUFFIXES, TAR_SUFFIXES, has_image_suffix, has_video_suffix, is_system_file
from ..settings import FROM_PYTHON, DataSettings
from ..streams import Stream
from ..table import TRAIN, SampleTable
from .annotations import coco_rows
from .archives import TarShard, list_archive
from .feature_files import FEATURE_FILES, feature_files
from .files import File, Listing, is_url
from .hf_datasets import hub_rows, is_saved_dataset, parquet_rows, saved_rows
from .listings import Files, beside_samples, listing_rows, unread_annotations
from .lists import LIST_SUFFIXES, list_rows
from .overlap import named_like, without_repeats
from .python_datasets import python_rows
from .samples import SAMPLES
from .source import (
    HELD_OUT,
    NOT_IMAGES,
    OUTSIDE_SPLITS,
    REPEATED,
    VIDEOS,
    KnownSamples,
    Listings,
    MissingColumn,
    Parts,
    Source,
    Split,
    in_split,
    split_named,
    splits_of_files,
)

PARQUET_SUFFIXES = (".parquet", ".pq")
CONTAINER_SUFFIXES = (*ARCHIVE_SUFFIXES, *PARQUET_SUFFIXES)
MAX_EXPANSIONS = 1_000_000
ROWS_LOOKED_AT = 64
MAX_NOTES, NAMED_TABLES = 5, 5


class Together(list[str]):
    """Several paths that make one source, as a shell's glob gives them."""


def list_source(
    data: Any,
    settings: DataSettings,
    listings: Listings | None = None,
    by_path: bool = False,
    known_samples: KnownSamples | None = None,
) -> Source:
    """List the rows of `data`, and divide them into splits. With `by_path`, a Python list of paths has those as ids.

    A source that lacks `data.label_column` keeps its own labels, and has a `label_error`. A list whose files are not
    where it says may be about `known_samples`.
    """
    listings = {} if listings is None else listings
    try:
        return _open(data, settings, listings, by_path, known_samples)
    except MissingColumn as error:
        if error.setting != "label_column":
            raise
        source = _open(data, settings.model_copy(update={"label_column": None}), listings, by_path, known_samples)
        source.label_error = error
        if error.has_columns:
            source.notes.append(f"{error} That source keeps its own labels, if any.")
        return source


def training_places(settings: DataSettings) -> list[Any]:
    """The sources in `data.train`. Several files, or the split folders of one data set, are one."""
    paths = [Path(location) for location in settings.train]
    named = {split_named(path.name) for path in paths if path.is_dir() and not is_saved_dataset(path)}
    are_splits = TRAIN in named and named & set(HELD_OUT) and len({path.parent for path in paths}) == 1
    if (
        len(paths) > 1
        and not settings.weights
        and all(path.is_file() or (are_splits and path.exists()) for path in paths)
    ):
        return [Together(settings.train)]
    return list(settings.train)


def _open(
    data: Any, settings: DataSettings, listings: Listings, by_path: bool, known_samples: KnownSamples | None
) -> Source:
    if isinstance(data, Together):
        source = Source(f"{data[0]} and {len(data) - 1:,} more", settings, listings, known_samples=known_samples)
        parts = _rows_of_files([file for path in data for file in _files_at(Path(path), source)], source)
    elif isinstance(data, str | os.PathLike):
        source = Source(os.fspath(data), settings, listings, known_samples=known_samples)
        parts = _rows_at(source.location, source)
    else:
        source = Source(f"the {type(data).__name__}", settings, listings, "a local data set")
        parts = python_rows(data, source, by_path)
    source.splits = source.divide(parts)
    if not source.splits:
        found = ", ".join(f"{count:,} {what}" for what, count in source.skipped.items() if count)
        problem = f"{source.location} holds no {settings.noun}" + (f" (skipped: {found})." if found else ".")
        if source.location.lower().endswith((".yaml", ".yml")):
            problem += " For a YOLO data set, give its folder."
        raise HoldsVideos(problem) if source.skipped[VIDEOS] else UsageError(problem)
    if not settings.is_video:
        _check_for_videos(source)
    if source.is_as_asked and len(source.splits) == 1:
        [source.default_split] = source.splits
    if settings.ignores_labels:
        source.rewrite_labels(None)
    return source


def _check_for_videos(source: Source) -> None:
    """Refuse a source that lists videos in place of images, or that mostly holds videos and may be read as such."""
    files = [table.columns["fetch"][:: 1 + len(table) // ROWS_LOOKED_AT] for table in source.tables]
    are_videos = [_is_video_file(fetch) for part in files for fetch in part]
    if 2 * sum(are_videos) > len(are_videos):
        raise HoldsVideos(f"{source.location} lists videos.")
    if not source.settings.is_set("media") and source.skipped[VIDEOS] > sum(map(len, source.tables)) > 0:
        raise HoldsVideos(f"{source.location} holds more videos than images.")
    if source.skipped[VIDEOS] and not source.settings.is_set("media"):
        source.notes.append("To read the videos in place of the images, pass --data.media video.")


def _is_video_file(fetch: Any) -> bool:
    """Whether a row names a video, also by only its id."""
    name = getattr(fetch, "file", None) or ""
    if isinstance(fetch, File) and not (is_url(name) or has_image_suffix(name)):
        name = str(replace(fetch, is_video=True)())
    return has_video_suffix(name.partition("?")[0] if is_url(name) else name)


def _rows_at(location: str, source: Source) -> Parts:
    if location in SAMPLES:
        return SAMPLES[location](source)
    if location == FROM_PYTHON:
        raise UsageError("This run's data came from Python. Pass it again: train(recipe, dataset=...).")
    if is_url(location):
        urls = _expand_braces(location)
        paths = [url.partition("?")[0] for url in urls]
        shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (commonpath would fold "://")
        source.is_as_asked = True
        return _rows_of_containers({path[shared:]: url for path, url in zip(paths, urls, strict=True)}, source)

    path = Path(location).expanduser()
    if not path.exists():
        path = Path(location.replace("\\", "/")).expanduser()
    if path.is_dir():
        return (
            saved_rows(path, source)
            if is_saved_dataset(path)
            else _rows_of_folder(Listing.of_folder(path, source), source)
        )
    if path.exists():
        return _rows_of_files([str(path)], source)
    if re.search(r"[*?\[{]", location):
        return _rows_of_files(source.listed(location, lambda: list(_matches(str(path), source))), source)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not path.parent.exists():
        return hub_rows(location, source)
    raise UsageError(f"{location} does not exist. Give a folder or a file, or a Hub data set as org/name.")


def _rows_of_files(paths: list[str], source: Source) -> Parts:
    if not paths:
        raise UsageError(f"{source.location} holds no files.")
    absolute = sorted({os.path.abspath(path) for path in paths})  # noqa: PTH100  (links keep their own names)
    root = Path(os.path.commonpath([Path(path).parent for path in absolute]))
    names = [Path(path).relative_to(root).as_posix() for path in absolute]
    features = feature_files(names, root) if len(names) > 1 else set()
    files = {name: path for name, path in zip(names, absolute, strict=True) if name not in features}
    if not files or not all(name.lower().endswith((*CONTAINER_SUFFIXES, *LIST_SUFFIXES)) for name in files):
        return _rows_of_folder(Listing(root, names), source)
    source.skipped[FEATURE_FILES] += len(features)
    source.opened_from.append((root, list(files)))
    source.is_as_asked = True
    return _rows_of_containers(files, source)


def _rows_of_folder(listing: Listing, source: Source) -> Parts:
    """A folder's own images, or those in its archives or Parquet files, or if it has none, those that it lists."""
    files = Files.sort(listing, source)
    containers = [name for name in files.others if name.lower().endswith(CONTAINER_SUFFIXES)]
    files.others = [name for name in files.others if not name.lower().endswith(CONTAINER_SUFFIXES)]
    lists = splits_of_files(
        [name for name in files.others if name.lower().endswith(LIST_SUFFIXES[:-1]) and "/" not in name]
    )
    has_containers = len(containers) >= len(files.media) or TRAIN in splits_of_files(containers).values()
    if containers and has_containers and TRAIN not in lists.values():
        source.skipped["loose images beside the tables or archives"] += len(files.media)
        chosen, reason = containers, "labels are read only from inside the archives or tables beside it"
    elif not files.media and TRAIN in lists.values():
        chosen, reason = [name for name in lists if lists[name]], "the lists that are named for splits come first"
    elif not files.media:
        chosen, reason = [name for name in lists if not name.lower().endswith(".txt")], "it lies in another folder"
    else:
        source.skipped["tables or archives beside the images"] += len(containers)
        source.public_name = f"a local {source.settings.media} folder"
        parts = listing_rows(files, source, lambda rows: _joined({name: [own] for name, own in rows.items()}, source))
        source.notes += unread_annotations(containers)
        return parts

    parts = _rows_of_containers({name: str(listing.root / name) for name in chosen}, source)
    unused = [name for name in files.others if name not in chosen]
    sidecars = beside_samples(files.media, unused)
    tables = [name for name in unused if name.lower().endswith((".csv", ".tsv", ".jsonl")) and name not in sidecars]
    source.skipped[NOT_IMAGES] += len(unused)
    source.notes += [f"{name} is not used, because {reason}." for name in tables[:NAMED_TABLES]]
    source.notes += unread_annotations(unused, sidecars)
    return parts


def _rows_of_containers(files: dict[str, str], source: Source) -> Parts:
    """The rows of tables, archives or lists, given as {name: path or URL}."""
    named, first_note = _splits_of(list(files)), len(source.notes)
    rows: dict[str, Parts] = {}
    for name, location in files.items():
        if named[name] is None:
            source.skipped[OUTSIDE_SPLITS] += 1
        elif not name.lower().endswith(PARQUET_SUFFIXES):
            rows[name] = _rows_of_container(name, location, source, is_held_out=named[name] in HELD_OUT)
        elif (
            name
            == (
                shards := [
                    each for each in files if each.lower().endswith(PARQUET_SUFFIXES) and named[each] == named[name]
                ]
            )[0]
        ):
            rows[name] = parquet_rows([files[each] for each in shards], source)
    # Each of a thousand shards may have notes of its own.
    notes = list(dict.fromkeys(source.notes[first_note:]))
    source.notes[first_note:] = notes if len(rows) == 1 else notes[:MAX_NOTES]
    if more := len(notes) - len(source.notes[first_note:]):
        source.notes.append(f"The other files have {more:,} more notes. Give one alone to see its own.")
    source.public_name = "local tables or archives"
    return _joined(rows, source, named)


def _rows_of_container(name: str, location: str, source: Source, is_held_out: bool) -> Parts:
    if name.lower().endswith(TAR_SUFFIXES) and (source.settings.streaming or is_url(location)):
        return [Stream([TarShard(location, source.settings, is_held_out)])]
    if is_url(location):
        raise UsageError(f"Only tar shards and Parquet can be read from a URL. Download {location} first.")
    if (annotated := coco_rows(Path(location), source)) is not None:
        return [annotated]
    if name.lower().endswith(LIST_SUFFIXES):
        return list_rows(Path(location), source)
    files = Files.sort(source.listed(location, partial(list_archive, Path(location))), source)
    return listing_rows(files, source, lambda _: [])


def _splits_of(names: list[str]) -> dict[str, str | None]:
    """A file that is named for no split is for training, unless another is named for that."""
    named = splits_of_files(names)
    return named if TRAIN in named.values() else {name: split or TRAIN for name, split in named.items()}


def _joined(rows: dict[str, Parts], source: Source, named: dict[str, str | None] | None = None) -> Parts:
    """Make one part of each split, from the `rows` of files by their names. A held-out file's rows are all held out."""
    named = named or _splits_of(list(rows))
    members: dict[str, list[tuple[str, Split]]] = {}
    for name, parts in rows.items():
        for split, part in source.divide(parts).items():
            title = "parquet" if name.lower().endswith(PARQUET_SUFFIXES) else name
            members.setdefault(split if named[name] == TRAIN else str(named[name]), []).append((title, part))
    joined: dict[str, Split] = {}
    for split, own in members.items():
        titles, tables = (
            [name for name, part in own if isinstance(part, SampleTable)],
            [part for _, part in own if isinstance(part, SampleTable)],
        )
        streams = [part for _, part in own if isinstance(part, Stream)]
        if tables and streams:
            raise UsageError(f"{titles[0]} cannot be streamed. Give it as a source of its own, with data.weights.")
        if streams:
            joined[split] = Stream([shard for stream in streams for shard in stream.shards], split=split)
            continue
        kept = tables if source.settings.reads_captions else without_repeats(tables)
        source.skipped[REPEATED] += sum(map(len, tables)) - sum(map(len, kept))
        joined[split] = in_split(SampleTable.joined(kept, titles), split)
    train = joined.get(TRAIN)
    return [
        named_like(part, train) if isinstance(part, SampleTable) and isinstance(train, SampleTable) else part
        for part in joined.values()
    ]


def _files_at(path: Path, source: Source) -> list[str]:
    return [str(path / name) for name in Listing.of_folder(path, source).names] if path.is_dir() else [str(path)]


def _matches(pattern: str, source: Source) -> Iterator[str]:
    for expanded in _expand_braces(pattern):
        matches = [Path(match) for match in glob.glob(expanded, recursive=True)]  # noqa: PTH207
        if not matches:
            raise UsageError(f"{expanded} matches no file.")
        for match in matches:
            if not any(map(is_system_file, match.parts)):
                yield from _files_at(match, source)


def _expand_braces(pattern: str) -> list[str]:
    """Expand patterns such as `a-{08..10}.tar` and `{a,b}.tar`, which is how WebDataset writes lists of shards."""
    choices: list[list[str]] = []
    count = 1
    for index, part in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        span = re.fullmatch(r"(\d+)\.\.(\d+)", part) if index % 2 else None
        words = part.split(",") if index % 2 else [part]
        count *= int(span[2]) - int(span[1]) + 1 if span else len(words)
        if not 0 < count <= MAX_EXPANSIONS:
            raise UsageError(f"{pattern} must stand for between 1 and {MAX_EXPANSIONS:,} names.")
        if span:
            words = [str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2]) + 1)]
        choices.append(words)
    return ["".join(parts) for parts in itertools.product(*choices)]
