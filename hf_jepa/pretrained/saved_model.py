"""Finding and loading a saved model by its name, which is a folder or a Hub id."""

import copy
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers.utils import is_timm_config_dict

from ..common.errors import UsageError, first_line
from ..common.fast_linear import use_fast_linears
from ..common.outputs import Place
from ..common.precision import Precision
from ..common.settings import AUTO
from ..data.settings import FOR_VIDEOS, DataSettings
from ..hub.client import HUB_ERRORS, hub_timeout, with_retries
from ..hub.files import (
    CARD_FILE,
    CONFIG_FILE,
    JOINT_PROCESSOR_FILE,
    POOLING_KEY,
    PREDICTOR_FOLDER,
    PROCESSOR_FILE,
    VIDEO_PROCESSOR_FILE,
)
from .encoder import Encoder
from .kinds import TIMM_TYPE, backbone_of, kind_of
from .loading import PICKLED_FILE, loading, read_json
from .model_kind import Config, ModelKind
from .video_encoder import VideoEncoder, VideoViews

LEAST_BYTES_PER_PIXEL = 24  # three channels of floats, before and after normalisation


@dataclass(frozen=True)
class SavedModel:
    """A model in a folder or on the Hub. Only its config is read at first, so mistakes show before a long download."""

    name: str
    config: Config
    hub_id: str | None  # None for a folder

    @classmethod
    def find(cls, model: Place) -> "SavedModel":
        name = _folder_or_hub_id(os.fspath(model))
        hub_id, path = None, Path(name, CONFIG_FILE)
        if not Path(name).is_dir():
            with (
                loading(f"{name}, which is no folder and cannot be had from the Hub"),
                hub_timeout(),
            ):  # This call retries by itself.
                hub_id, path = name, Path(hf_hub_download(name, CONFIG_FILE))
        config = read_json(path, name)
        if is_timm_config_dict(config):
            config.setdefault("model_type", TIMM_TYPE)
        if "model_type" not in config:
            raise UsageError(f"Cannot load {name}: it has no config.json of a transformers model.")
        return cls(name, config, hub_id)

    @property
    def kind(self) -> ModelKind:
        return kind_of(self.config.get("model_type"))

    @property
    def identity(self) -> str | Path:
        """What two names of one model have in common."""
        return self.hub_id or Path(self.name).resolve()

    @property
    def takes_only_videos(self) -> bool:
        return self.kind.media(self.config) == "video"

    def expect_its_data(self, settings: DataSettings) -> None:
        """Set the data to be videos if the model takes only those. An image encoder takes whichever is found."""
        if self.kind.decodes:
            settings.expect("image", self.name)
        elif self.takes_only_videos:
            settings.expect("video", self.name)
        if self.kind.aligns_text:
            settings.fill(spans=True)  # as it was trained

    def check_aligns_text(self, need: str) -> None:
        """Raise unless the model is a dual encoder. `need` begins the error message, as in "Embedding text needs"."""
        if not self.kind.aligns_text:
            advice = (
                " A run with it as --model.init_from and --max_steps 0 makes it one."
                if self.kind.has_text_tower
                else ""
            )
            raise UsageError(
                f"{need} a model that --objective.name contrastive has trained, and {self.name} is none.{advice}"
            )

    def pooling(self, asked: str | None) -> str:
        """The pooling that was asked for. For "auto" or None, it is the one that the export records, else the mean."""
        if asked == "aligned":
            self.check_aligns_text("The pooling `aligned` needs")
        return self.config.get(POOLING_KEY, "mean") if asked in (None, AUTO) else str(asked)

    @cached_property
    def processor(self) -> Any:
        with self._loading():
            return self.kind.load_processor(self.name, self.config)

    def load(self, device: torch.device) -> Any:
        """Load the model for inference."""
        with self._loading():
            model = self.kind.load(self.name, self.config)
        return model.to(device).eval()

    def load_encoder(
        self,
        settings: DataSettings,
        device: torch.device,
        image_size: int | None = None,
        video_views: VideoViews | None = None,
        bf16: bool | None = False,
    ) -> Encoder:
        """Load the model's vision encoder, with the preprocessing that it expects. A `bf16` of None is automatic."""
        self._check_before_download(image_size)
        encoder = self.encoder_in(self.load(device), settings, image_size, video_views)
        if settings.shrink_to:
            encoder.prepare.reader.settings.check_shrinking(encoder.image_size)
        if device.type == "cpu":
            use_fast_linears(encoder.dual or encoder.backbone.model)
        return replace(encoder, precision=Precision.of(encoder.backbone.model, bf16))

    def load_whole(
        self, image_size: int | None = None, settings: DataSettings | None = None, video_views: VideoViews | None = None
    ) -> tuple[Encoder, Any]:
        """Load the encoder on the CPU with torch's plain layers, and the classifier that it is part of, or None."""
        self._check_before_download(image_size)
        if not self.kind.is_classifier(self.config):
            return self.encoder_in(
                self.load(torch.device("cpu")), settings or DataSettings(), image_size, video_views
            ), None
        with self._loading():
            classifier = self.kind.load_classifier(self.name, self.config).eval()
        return self.encoder_in(classifier.base_model, settings or DataSettings(), image_size, video_views), classifier

    def _check_before_download(self, image_size: int | None) -> None:
        if image_size and LEAST_BYTES_PER_PIXEL * image_size**2 > (memory := psutil.virtual_memory().total):
            raise UsageError(
                f"image_size {image_size:,} is too large for this machine's {memory / 1e9:,.0f} GB. Lower --image_size."
            )
        _ = self.processor  # It may have none.

    def encoder_in(
        self, model: Any, settings: DataSettings, image_size: int | None = None, video_views: VideoViews | None = None
    ) -> Encoder:
        """Return the vision encoder and preprocessing of a `model` that `load` has already returned."""
        kind, processor = self.kind, copy.deepcopy(self.processor)  # Its size may be changed.
        backbone = backbone_of(kind.encoder_in(model), is_resized=image_size is not None)
        backbone.check_image_size(image_size)
        dual = model if kind.aligns_text else None
        views = video_views or VideoViews()
        if self.takes_only_videos:
            settings = settings.model_copy(update={"media": "video"})
            return VideoEncoder.of_video(backbone, dual, self.config, processor, settings, image_size, views)
        if not settings.is_video and (given := views.given()):
            raise UsageError(f"{given[0]} {FOR_VIDEOS}")
        reading = DataSettings() if settings.is_video else settings
        if kind.is_our_export(self.config):
            encoder = Encoder.of_our_export(backbone, dual, processor, reading, image_size)
        else:
            encoder = Encoder.of_stock_model(self.name, backbone, processor, reading, image_size)
        return (
            VideoEncoder.of_frames(encoder, self.name, self.config, settings, views) if settings.is_video else encoder
        )

    def download(self) -> Path:
        """Return a local folder with the weights, processor and card. A pickle is fetched only as a last resort."""
        if self.hub_id is None:
            return Path(self.name)
        wanted = [CONFIG_FILE, "model*.safetensors*", PROCESSOR_FILE, VIDEO_PROCESSOR_FILE, JOINT_PROCESSOR_FILE]
        folder = self._download([*wanted, CARD_FILE, f"{PREDICTOR_FOLDER}/*"])
        return folder if any(folder.glob("*.safetensors")) else self._download([PICKLED_FILE])

    def _download(self, patterns: list[str]) -> Path:
        try:
            return Path(with_retries(lambda: snapshot_download(self.name, allow_patterns=patterns)))
        except HUB_ERRORS as error:
            raise UsageError(f"Cannot download {self.name} from the Hub: {first_line(error)}") from error

    def _loading(self) -> Any:
        role = "a video encoder" if self.takes_only_videos else "a vision encoder"
        return loading(f"{self.name} as {role}", warnings=True)  # They name any weights that go unused.


def _folder_or_hub_id(name: str) -> str:
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    if not Path(name).is_dir() and (name.count("/") != 1 or Path(name).parent.exists()):
        if Path(name).is_file():
            raise UsageError(f"{name} is a file. Give a model's folder; `hf-jepa convert` makes one of a checkpoint.")
        raise UsageError(f"{name} does not exist. Give a model's folder, or its Hub id as org/name.")
    if Path(name, "checkpoint.json").exists():
        raise UsageError(
            f"{name} is a checkpoint, which is for resuming. Give a finished run's folder or its best/, or make a "
            "model of it with `hf-jepa convert`."
        )
    return name
