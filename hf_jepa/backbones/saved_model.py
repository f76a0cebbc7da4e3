"""The model that a command is given: what kind it is, and loading it."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModel, PreTrainedConfig

from ..common.errors import UsageError, first_line
from ..common.fast_linear import use_fast_linears
from ..data.settings import DataSettings
from ..hub.files import COMPOSITE_TYPES, DUAL_TYPE
from .encoder import Encoder
from .places import model_place
from .text_tower import TextTower
from .video_encoder import VideoEncoder, Viewing
from .vit.stock_formats import VIDEO_TYPES
from .weights import load_whole

Place = str | os.PathLike[str]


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
