"""A saved video encoder, with the clips and crops in which it sees a video."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF
from transformers import AutoVideoProcessor, VJEPA2VideoProcessor

from ..common.errors import UsageError, first_line
from ..data.image_set import Item
from ..data.reading import CENTRE
from ..data.settings import DataSettings
from ..data.transforms import Normalize, clip_views
from ..data.video.reading import ClipReader
from ..models.video_encoder import JepaVideoEncoder
from .encoder import JOINED_LAYERS, Encoder, Preparation, check_image_size
from .quiet import no_progress_bars
from .vit.stock_formats import own_encoder
from .weights import check_loaded

PUBLISHED_FRAME_RATE = 4.0  # for a model that does not record its own
TOKENS_AT_ONCE = 16_384
MOST_VIEWS = 256


@dataclass(frozen=True)
class Viewing:
    """How a video is looked at: in `clips` parts of its length, and `crops` places of its frame."""

    clips: int = 1
    crops: int = 1
    num_frames: int | None = None

    def __post_init__(self) -> None:
        if min(self.clips, self.crops, 1 if self.num_frames is None else self.num_frames) < 1:
            raise UsageError("clips, crops and num_frames must be at least 1.")
        if self.clips * self.crops > MOST_VIEWS:
            raise UsageError(f"clips x crops must be at most {MOST_VIEWS}.")


@dataclass(frozen=True)
class ViewsReader(ClipReader):
    """Reads a video as its clips one after another, (clips * frames, 3, height, width)."""

    clips: int = 1

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        clips = self.read_clips(item, self.clips, where[0])
        size = list(clips[0].shape[-2:])
        return torch.cat([clip if list(clip.shape[-2:]) == size else TF.resize(clip, size) for clip in clips])


@dataclass(frozen=True)
class VideoPreparation(Preparation):
    reader: ViewsReader
    crops: int = 1

    def view(self, image: Tensor) -> Tensor:
        """(crops, clips, frames, 3, size, size), before normalisation."""
        return torch.stack(clip_views(image, self.reader.image_size, self.crops)).unflatten(1, (self.reader.clips, -1))

    def __call__(self, image: Tensor) -> Tensor:
        """Left as bytes, because clips are large."""
        return self.view(image)


@dataclass(frozen=True)
class VideoEncoder(Encoder):
    prepare: VideoPreparation

    @classmethod
    def load_video(
        cls,
        name: str,
        stored_config: dict[str, Any],
        settings: DataSettings,
        image_size: int | None,
        viewing: Viewing,
        device: torch.device,
    ) -> "VideoEncoder":
        """Always as our own class, because the stock one gets positions wrong at another resolution."""
        try:
            with no_progress_bars():
                options = {"config": own_encoder(stored_config)[1], "dtype": torch.float32, "output_loading_info": True}
                model, report = JepaVideoEncoder.from_pretrained(name, **options)
                processor = VJEPA2VideoProcessor(crop_size=model.config.image_size)  # if it comes with none
                if not Path(name).is_dir() or any(Path(name).glob("*processor_config.json")):
                    processor = AutoVideoProcessor.from_pretrained(name, trust_remote_code=False)
        except Exception as error:
            raise UsageError(f"Cannot load {name} as a video encoder: {first_line(error)}") from error
        check_loaded(name, report)
        return cls(model.to(device).eval(), _preparation(model.config, processor, settings, image_size, viewing), {})

    @classmethod
    def of_video_dual(
        cls, name: str, dual: Any, settings: DataSettings, image_size: int | None, viewing: Viewing
    ) -> "VideoEncoder":
        tower, processor = dual.vision_model, AutoVideoProcessor.from_pretrained(name, trust_remote_code=False)
        return cls(tower, _preparation(tower.config, processor, settings, image_size, viewing), {}, dual)

    @property
    def grid(self) -> tuple[int, int, int]:
        reader, config = self.prepare.reader, self.model.config
        side = reader.image_size // config.patch_size
        return reader.num_frames // config.tubelet_size, side, side

    @property
    def clips_at_once(self) -> int:
        steps, rows, columns = self.grid
        return max(1, TOKENS_AT_ONCE // (steps * rows * columns))

    @property
    def batch_size(self) -> int:
        return max(1, min(super().batch_size, self.clips_at_once // (self.prepare.crops * self.prepare.reader.clips)))

    def describe(self) -> str:
        reader, crops = self.prepare.reader, self.prepare.crops
        clips = "one clip" if reader.settings.spread_frames else "the middle clip"
        clips = clips if reader.clips == 1 else f"{reader.clips} clips"
        return f"{clips} of {reader.sampler.describe()}" + (f", in {crops} crops" if crops > 1 else "")

    def tokens(self, views: Tensor) -> Tensor:
        """(batch, crops, cells, width), with the tokens of all clips side by side."""
        return self._each_view(views, "dense").flatten(2, -2)

    def __call__(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        """(batch, width), the mean over all views, or (batch, time steps, rows, columns, width) for `dense`."""
        if pooling == "cls":
            raise UsageError("No class token is read from a video model. Use --pooling mean.")
        if pooling == "dense" and self.prepare.crops > 1:
            raise UsageError("Dense features are of one crop. Leave --crops out.")
        features = self._each_view(pixel_values, pooling)
        if pooling == "dense":
            return features[:, 0].flatten(1, 2)
        return F.normalize(features.mean((1, 2)), dim=1) if pooling == "aligned" else features.mean((1, 2))

    @torch.no_grad()
    def _each_view(self, views: Tensor, pooling: str) -> Tensor:
        settings, model = self.prepare.reader.settings, self.model
        normalize = Normalize(settings.image_mean, settings.image_std).to(model.device)
        features = []
        for clips in views.flatten(0, 2).split(self.clips_at_once):
            pixel_values = normalize(clips.to(model.device))
            if pooling == "aligned":
                features.append(super().__call__(pixel_values, pooling))
                continue
            output = model(pixel_values, output_hidden_states=pooling == "last4")
            self.check_finite(output.last_hidden_state)
            if pooling == "last4":
                layers = output.hidden_states[1:][-JOINED_LAYERS:]
                features.append(torch.cat([model.layernorm(layer).mean(1) for layer in layers], dim=1))
            elif pooling == "dense":
                features.append(output.last_hidden_state.unflatten(1, self.grid))
            else:
                features.append(output.pooler_output)
        return torch.cat(features).unflatten(0, views.shape[:3])


def _preparation(
    config: Any, processor: Any, settings: DataSettings, image_size: int | None, viewing: Viewing
) -> VideoPreparation:
    check_image_size(image_size, config.patch_size)
    reader = views_reader(config, processor, settings, viewing)
    return VideoPreparation(replace(reader, image_size=image_size or reader.image_size), crops=viewing.crops)


def views_reader(config: Any, processor: Any, settings: DataSettings, viewing: Viewing) -> ViewsReader:
    """As the model was trained, unless the user says otherwise. `config` is ours or the stock one."""
    frames = viewing.num_frames or config.num_frames
    if frames % config.tubelet_size:
        raise UsageError(f"num_frames {frames} must be a multiple of the model's tubelet size, {config.tubelet_size}.")
    settings = settings.model_copy(update={key: list(getattr(processor, key)) for key in ("image_mean", "image_std")})
    settings.read_videos_like(vars(processor))
    if not settings.has_a_pace:
        settings.frame_rate = PUBLISHED_FRAME_RATE
    return ViewsReader(settings, processor.crop_size["height"], frames, clips=viewing.clips)
