"""The first steps of every command that reads images or videos with a saved model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, PreTrainedConfig

from ..data.settings import DataSettings
from ..data.sources.locations import open_location
from ..data.sources.python_datasets import open_python_dataset
from ..data.sources.source import Source
from ..data.unreadable import UnreadableFiles
from ..errors import UsageError, first_line
from ..evaluation.encoders import Encoder
from ..evaluation.video_encoders import VideoEncoder, Viewing
from ..fast_linear import use_fast_linears
from ..hub.files import COMPOSITE_TYPES, DUAL_TYPE
from ..hub.places import model_place
from ..hub.stock import VIDEO_TYPES
from ..hub.stored_tensors import load_whole
from ..hub.text_tower import TextTower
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
        vision = config["vision_config"] if config["model_type"] == DUAL_TYPE else config
        settings.expect("video" if vision["model_type"] in VIDEO_TYPES else "image", name)
        if config["model_type"] == DUAL_TYPE:
            settings.fill(spans=True)  # as it was trained
        if not settings.is_video and viewing != Viewing():
            raise UsageError(f"clips, crops and num_frames are for video models, and {name} takes images.")
        return cls(name, config, viewing)

    @property
    def is_dual(self) -> bool:
        return self.config["model_type"] == DUAL_TYPE

    def check_dual(self, need: str) -> None:
        if not self.is_dual:
            is_clip = self.config["model_type"] == "clip"
            advice = " A run with it as --model.init_from and --max_steps 0 makes it one." * is_clip
            raise UsageError(
                f"{need} a model that --objective.name contrastive has trained, and {self.name} is none.{advice}"
            )

    def pooling(self, asked: str | None) -> str:
        if asked == "aligned":
            self.check_dual("The pooling `aligned` needs")
        return asked or ("aligned" if self.is_dual else "mean")

    def load_whole(self, device: torch.device) -> Any:
        """One of our composite models."""
        return load_whole(AutoModel, self.name).to(device).eval()

    def load_tokenizer(self) -> Any:
        text = TextTower.open(self.name)
        return text.tokenizer(text.longest)

    def load(self, settings: DataSettings, image_size: int | None, device: torch.device) -> Encoder:
        encoder: Encoder
        if self.is_dual and settings.is_video:
            encoder = VideoEncoder.of_video_dual(self.name, self.load_whole(device), settings, image_size, self.viewing)
        elif self.config["model_type"] in COMPOSITE_TYPES:
            encoder = Encoder.within(self.name, self.load_whole(device), settings, image_size)
        elif settings.is_video:
            encoder = VideoEncoder.load_video(self.name, self.config, settings, image_size, self.viewing, device)
        else:
            encoder = Encoder.load(self.name, self.config, settings, image_size, device)
        if settings.shrink_to:
            encoder.prepare.reader.settings.check_shrinking(encoder.image_size)
        if device.type == "cpu":
            use_fast_linears(encoder.dual or encoder.model)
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
