"""Opening a path, glob, URL or Hub id as a source."""

import glob
import itertools
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from ...common.errors import HoldsVideos, UsageError
from ..settings import FROM_PYTHON, SAMPLE, VIDEO_SAMPLE, DataSettings
from .containers import CONTAINER_SUFFIXES, open_containers
from .feature_files import FEATURE_FILES, feature_files
from .files import is_url
from .folders import list_files
from .hf_datasets import is_saved_dataset, open_hub_dataset, open_saved_dataset
from .listings import open_listing
from .lists import LIST_SUFFIXES
from .relabelling import with_wanted_labels
from .sample import open_sample
from .sample_videos import open_video_sample
from .source import Source
from .splits import HELD_OUT, TRAIN, VIDEOS, is_system_file, split_named

MAX_EXPANSIONS = 1_000_000
FOR_VIDEOS = "Videos need a video model, which --objective.name vjepa trains."


def open_location(location: str, settings: DataSettings) -> Source:
    return _checked(_open(location, settings), location, settings)


def open_together(locations: list[str], settings: DataSettings) -> Source | None:
    """Open several files, or one data set's split folders, as one source, as a shell glob gives them. Else None."""
    paths = [Path(location) for location in locations]
    named = {split_named(path.name) for path in paths if path.is_dir() and not is_saved_dataset(path)}
    are_splits = TRAIN in named and named & set(HELD_OUT) and len({path.parent for path in paths}) == 1
    if len(paths) < 2 or not all(path.is_file() or (are_splits and path.exists()) for path in paths):
        return None
    return _checked(
        _open_files([file for path in paths for file in _files_at(path)], settings),
        f"{locations[0]} and {len(locations) - 1:,} more",
        settings,
    )


def _checked(source: Source, location: str, settings: DataSettings) -> Source:
    if not source.splits:
        found = ", ".join(f"{count:,} {what}" for what, count in source.skipped.items() if count)
        problem = f"{location} holds no {settings.noun}" + (f" (skipped: {found})." if found else ".")
        raise HoldsVideos(f"{problem} {FOR_VIDEOS}") if source.skipped[VIDEOS] else UsageError(problem)
    source.location = location
    return with_wanted_labels(source, settings)


def _open(location: str, settings: DataSettings) -> Source:
    if location == SAMPLE:
        return open_sample(settings.reads_captions)
    if location == VIDEO_SAMPLE:
        if not settings.is_video:
            raise HoldsVideos(f"{location} holds videos. {FOR_VIDEOS}")
        return open_video_sample(settings.reads_captions)
    if location == FROM_PYTHON:
        raise UsageError("This run's data came from Python. Pass it again: train(recipe, dataset=...).")
    if is_url(location):
        urls = _expand_braces(location)
        paths = [url.partition("?")[0] for url in urls]
        shared = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071  (commonpath would fold "://")
        return _as_asked(open_containers({path[shared:]: url for path, url in zip(paths, urls, strict=True)}, settings))

    path = Path(location).expanduser()
    if not path.exists():
        path = Path(location.replace("\\", "/")).expanduser()
    if path.is_dir():
        if is_saved_dataset(path):
            return replace(open_saved_dataset(path, settings), root=path, names=list_files(path, Counter()))
        skipped = Counter[str]()
        return open_listing(path, list_files(path, skipped), settings, skipped)
    if path.exists():
        return _open_files([str(path)], settings)
    if re.search(r"[*?\[{]", location):
        return _open_files(_matches(str(path)), settings)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not path.parent.exists():
        return open_hub_dataset(location, settings)
    raise UsageError(f"{location} does not exist. Give a folder or a file, or a Hub data set as org/name.")


def _open_files(paths: list[str], settings: DataSettings) -> Source:
    absolute = sorted({os.path.abspath(path) for path in paths})  # noqa: PTH100  (links keep their own names)
    root = Path(os.path.commonpath([Path(path).parent for path in absolute]))
    names = [Path(path).relative_to(root).as_posix() for path in absolute]
    features = feature_files(names, root) if len(names) > 1 else set()
    files = {name: path for name, path in zip(names, absolute, strict=True) if name not in features}
    if files and all(name.lower().endswith((*CONTAINER_SUFFIXES, *LIST_SUFFIXES)) for name in files):
        source = _as_asked(open_containers(files, settings))
        source.skipped[FEATURE_FILES] += len(features)
        source.root, source.names = root, list(files)
        return source
    return open_listing(root, names, settings, Counter())


def _as_asked(source: Source) -> Source:
    """Make a source's only split its default, because a user who names just `test.parquet` means that file."""
    source.default_split = next(iter(source.splits)) if len(source.splits) == 1 else TRAIN
    return source


def _files_at(path: Path) -> list[str]:
    return [str(path / name) for name in list_files(path, Counter())] if path.is_dir() else [str(path)]


def _matches(pattern: str) -> list[str]:
    files = []
    for expanded in _expand_braces(pattern):
        matches = [Path(match) for match in glob.glob(expanded, recursive=True)]  # noqa: PTH207
        if not matches:
            raise UsageError(f"{expanded} matches no file.")
        for match in matches:
            if not any(map(is_system_file, match.parts)):
                files += _files_at(match)
    if not files:
        raise UsageError(f"{pattern} holds no files.")
    return files


def _expand_braces(pattern: str) -> list[str]:
    """Expand patterns such as `a-{08..10}.tar` and `{a,b}.tar`, which is how WebDataset writes lists of shards."""
    choices: list[list[str]] = []
    count = 1
    for index, part in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        span = re.fullmatch(r"(\d+)\.\.(\d+)", part) if index % 2 else None
        numbers = range(int(span[1]), int(span[2]) + 1) if span else range(0)
        count *= numbers.stop - numbers.start if span else part.count(",") + 1 if index % 2 else 1
        if not 0 < count <= MAX_EXPANSIONS:
            raise UsageError(f"{pattern} must stand for between 1 and {MAX_EXPANSIONS:,} names.")
        choices.append(
            [str(number).zfill(len(span[1])) for number in numbers]
            if span
            else part.split(",")
            if index % 2
            else [part]
        )
    return ["".join(parts) for parts in itertools.product(*choices)]
