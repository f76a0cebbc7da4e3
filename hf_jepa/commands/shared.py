"""What commands do before their work: checking options, opening the data, and claiming the output."""

import os
from pathlib import Path
from typing import Any

import torch

from ..backbones.saved_model import Place
from ..common.console import say
from ..common.errors import UsageError, did_you_mean
from ..common.machine import Machine, asked_threads, keep_freed_memory
from ..data.settings import DataSettings
from ..data.sources.locations import open_location
from ..data.sources.python_datasets import open_python_dataset
from ..data.sources.source import Source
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
    automatic = 0 if machine.device == "cpu" else min(machine.cores - 1, 8)
    return state.device, automatic if num_workers is None else num_workers


def open_source(data: Any, settings: DataSettings) -> Source:
    is_place = isinstance(data, str | os.PathLike)
    source = open_location(os.fspath(data), settings) if is_place else open_python_dataset(data, settings)
    if skipped := "; ".join(f"{what}: {count:,}" for what, count in source.skipped.items() if count):
        say(f"Skipped in {source.location}: {skipped}")
    return source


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
