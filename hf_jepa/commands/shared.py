"""What commands do before their work: checking options, opening the data, and claiming the output."""

import os
from pathlib import Path
from typing import Any

import torch

from ..backbones.saved_model import Place
from ..common.console import say
from ..common.errors import UsageError, did_you_mean
from ..common.machine import Machine, asked_threads, keep_freed_memory
from ..data.classes import check_classes, spelling_notes
from ..data.image_set import ImageSet
from ..data.settings import DataSettings
from ..data.sources.columns import NoColumns
from ..data.sources.locations import open_location
from ..data.sources.python_datasets import open_python_dataset
from ..data.sources.source import Source
from ..recipe.schema import Recipe
from ..training.devices import join_processes

STREAMED_LABELS_CHECKED = 256


def data_settings(given: dict[str, Any], allowed: tuple[str, ...] = ()) -> DataSettings:
    """Build `DataSettings` from a command's keyword options. `allowed` lists the dotted keys that it takes."""
    names = [key.removeprefix("data.") for key in allowed]
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f"This function has no option {unknown[0]}.{did_you_mean(unknown[0], names)}")
    settings = Recipe.from_layers({f"data.{key}": value for key, value in given.items()}).data
    settings.expect_classes("eval_split" in names)  # Only a command that scores has a split to score on.
    return settings


def start(batch_size: int | None, num_workers: int | None) -> tuple[torch.device, int]:
    """Set up the processes and threads for a command, and return its device and number of loader workers."""
    if (batch_size is not None and batch_size < 1) or (num_workers or 0) < 0:
        raise UsageError("batch_size must be at least 1, and num_workers at least 0.")
    state = join_processes()
    machine = Machine.detect(state.device, state.num_processes)
    torch.set_num_threads(asked_threads() or machine.cores)
    keep_freed_memory()
    automatic = min(machine.cores - 1, 8) if machine.device == "cuda" else 0
    return state.device, automatic if num_workers is None else num_workers


def open_source(data: Any, settings: DataSettings, is_test: bool = False) -> Source:
    """Open a place or a Python data set, check its labels if they are to be classes, and say what is not used.

    A set that `is_test` may have a single sample of each class.
    """
    try:
        source = _open(data, settings)
    except NoColumns:
        if not settings.needs_classes:
            raise
        # Class folders may be scored against a table, and the column is then the table's.
        source = _open(data, settings.model_copy(update={"label_column": None}))
        source.notes.append(f"{source.location} has no {settings.label_column!r}, so its labels are its own.")
    if settings.needs_classes:
        heads = [
            split if isinstance(split, ImageSet) else split.head(STREAMED_LABELS_CHECKED)
            for split in source.splits.values()
        ]
        check_classes(heads, source.location, are_whole=not is_test and len(source.image_sets) == len(heads))
        source.notes += spelling_notes(heads)
    for line in [*source.skip_notes, *(f"Note: {note}" for note in dict.fromkeys(source.notes))]:
        say(line)
    return source


def _open(data: Any, settings: DataSettings) -> Source:
    if isinstance(data, str | os.PathLike):
        return open_location(os.fspath(data), settings)
    return open_python_dataset(data, settings, by_path=True)


def writable(out: Place, suffixes: tuple[str, ...] = ()) -> Path:
    path = Path(out).expanduser()
    if suffixes and path.suffix not in suffixes:
        raise UsageError(f"{path} must end in {' or '.join(suffixes)}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}.")
    return path
