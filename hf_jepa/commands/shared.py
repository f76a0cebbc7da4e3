"""What commands do before their work: checking options, opening the data, and claiming the output."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..backbones.saved_model import Place
from ..common.console import say
from ..common.errors import UsageError, did_you_mean
from ..common.machine import Machine, asked_threads, keep_freed_memory
from ..data.settings import DataSettings
from ..data.sources.columns import NoColumns
from ..data.sources.locations import open_location
from ..data.sources.masks import MASKS, MASKS_NOTE
from ..data.sources.python_datasets import open_python_dataset
from ..data.sources.source import Source
from ..hub.files import CONFIG_FILE
from ..recipe.schema import Recipe
from ..training.devices import join_processes


def data_settings(given: dict[str, Any], allowed: tuple[str, ...] = ()) -> DataSettings:
    """Build `DataSettings` from a command's keyword options. `allowed` lists the dotted keys that it takes."""
    names = [key.removeprefix("data.") for key in allowed]
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f"This function has no option {unknown[0]}.{did_you_mean(unknown[0], names)}")
    return Recipe.from_layers({f"data.{key}": value for key, value in given.items()}).data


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


def open_source(data: Any, settings: DataSettings) -> Source:
    """Open a place or a Python data set, whose labels are at most copied, and say what is not used."""
    return say_notes(_open(data, settings))


def open_with_any_labels(data: Any, settings: DataSettings) -> Source:
    """Open one of a command's several sources, in silence. `data.label_column` may be meant for another."""
    try:
        return _open(data, settings)
    except NoColumns:
        source = _open(data, settings.model_copy(update={"label_column": None}))
        source.notes.append(f"{source.location} has no {settings.label_column!r}, so its labels are its own.")
        return source


def say_notes(source: Source, uses_masks: bool = False) -> Source:
    if uses_masks and any(images.has_masks for images in source.image_sets):  # They are then not left out.
        del source.skipped[MASKS]
        source.notes = [note for note in source.notes if not note.startswith(MASKS_NOTE)]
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


def empty_folder(out: Place) -> Path:
    """Claim a folder for a new model."""
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is taken. Give a new or empty folder.")
    writable(folder / CONFIG_FILE)
    return folder


def check_not_an_input(out: Path | None, *inputs: Any) -> None:
    if out and out.resolve() in _paths(inputs):
        raise UsageError(f"{out} is also an input, and would be lost. Write to another file.")


def check_outside(folder: Place, *inputs: Any) -> None:
    """Refuse to write pictures into the data, where the next command would take them for samples."""
    for path in _paths(inputs):
        if Path(folder).expanduser().resolve().is_relative_to(path):
            raise UsageError(f"{folder} is inside {path}, where its pictures would be taken for data. Choose another.")


def _paths(inputs: tuple[Any, ...]) -> list[Path]:
    return [Path(each).expanduser().resolve() for each in inputs if isinstance(each, str | os.PathLike)]


def sample_name(row: Mapping[str, Any]) -> str | int:
    """A sample's `id`, with its `split` if that is only a row number, and with the `start` of its span."""
    is_row_number = str(row["id"]).isdecimal() or str(row["id"]).startswith("shard ")
    name = f"{row['split']}/{row['id']}" if row.get("split") and is_row_number else row["id"]
    return f"{name} from {float(row['start']):.2f} s" if "start" in row else name
