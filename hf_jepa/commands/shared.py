"""The first steps of every command that reads images or videos with a saved model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..data.settings import DataSettings
from ..data.sources.locations import open_location
from ..data.sources.python_datasets import open_python_dataset
from ..data.sources.source import Source
from ..data.unreadable import UnreadableFiles
from ..errors import UsageError, first_line
from ..evaluation.encoders import Encoder
from ..evaluation.video_encoders import VideoEncoder, Viewing
from ..fast_linear import use_fast_linears
from ..hub.places import model_place
from ..hub.stock import VIDEO_TYPES
from ..machine import Machine, asked_threads, keep_freed_memory
from ..recipe import Recipe
from ..training.devices import join_processes
from ..training.reporting import say

Place = str | os.PathLike[str]


def data_settings(given: dict[str, Any]) -> DataSettings:
    return Recipe.from_layers({f"data.{key}": value for key, value in given.items()}).data


@dataclass(frozen=True)
class SavedModel:
    """Its config is read before the data is opened, and its weights after."""

    name: str
    config: dict[str, Any]
    viewing: Viewing

    @classmethod
    def find(cls, model: Place, settings: DataSettings, viewing: Viewing) -> "SavedModel":
        """Also settles whether the data is images or videos."""
        name = model_place(os.fspath(model))
        try:
            config, _ = PreTrainedConfig.get_config_dict(name)
        except Exception as error:
            raise UsageError(f"Cannot load {name} as a vision encoder: {first_line(error)}") from error
        if "model_type" not in config:
            raise UsageError(f"Cannot load {name} as a vision encoder: it has no config.json of a transformers model.")
        settings.expect("video" if config["model_type"] in VIDEO_TYPES else "image", name)
        if not settings.is_video and viewing != Viewing():
            raise UsageError(f"clips, crops and num_frames are for video models, and {name} takes images.")
        return cls(name, config, viewing)

    def load(self, settings: DataSettings, image_size: int | None, device: torch.device) -> Encoder:
        if settings.is_video:
            encoder: Encoder = VideoEncoder.load_video(
                self.name, self.config, settings, image_size, self.viewing, device
            )
        else:
            encoder = Encoder.load(self.name, self.config, settings, image_size, device)
        if settings.shrink_to:
            encoder.prepare.reader.settings.check_shrinking(encoder.image_size)
        if device.type == "cpu":
            use_fast_linears(encoder.model)
        return encoder


def start(batch_size: int | None, num_workers: int | None) -> tuple[torch.device, int]:
    """The device, and the number of loader workers."""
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


def name_unreadable(unreadable: UnreadableFiles) -> None:
    for name, reason in unreadable.reasons.items():
        say(f"Warning: skipped {name}: {reason}")
