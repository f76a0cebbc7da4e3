"""A saved video encoder, and how a video is cut into clips and crops for it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ..backbones.backbone import Backbone
from ..common.errors import UsageError
from ..data.reading import CENTRE
from ..data.settings import DataSettings
from ..data.table import Item
from ..data.transforms import Normalize, clip_views, without_far_ends
from ..data.video.reading import ClipReader
from .encoder import Encoder, Preprocessor

PUBLISHED_FRAME_RATE = 4.0  # for a model that does not record its own
TOKENS_AT_ONCE = 16_384
MAX_VIEWS = 256


@dataclass(frozen=True)
class VideoViews:
    """The views to take of a video: `clips` temporal clips of `num_frames` frames, each in `crops` spatial crops."""

    clips: int = 1
    crops: int = 1
    num_frames: int | None = None

    def __post_init__(self) -> None:
        if min(self.clips, self.crops, 1 if self.num_frames is None else self.num_frames) < 1:
            raise UsageError("clips, crops and num_frames must be at least 1.")
        if self.clips * self.crops > MAX_VIEWS:
            raise UsageError(f"clips x crops must be at most {MAX_VIEWS}.")


@dataclass(frozen=True)
class ViewsReader(ClipReader):
    """Reads a video as its clips one after another, (clips * frames, 3, height, width)."""

    clips: int = 1
    is_for_centre_crop: bool = True

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        clips = self.read_clips(item, self.clips, where[0])
        if self.is_for_centre_crop:  # here, because the pipelines crop with a stock processor
            clips = [without_far_ends(clip, self.image_size) for clip in clips]
        size = list(clips[0].shape[-2:])
        return torch.cat([clip if list(clip.shape[-2:]) == size else TF.resize(clip, size) for clip in clips])


@dataclass(frozen=True)
class VideoPreprocessor(Preprocessor):
    reader: ViewsReader
    crops: int = 1

    def view(self, image: Tensor) -> Tensor:
        """Return a video's views as (crops, clips, frames, 3, size, size), before normalisation."""
        return torch.stack(clip_views(image, self.reader.image_size, self.crops)).unflatten(1, (self.reader.clips, -1))

    def __call__(self, image: Tensor) -> Tensor:
        """Return a video's views as uint8. They are normalised later, on the device, because clips are large."""
        return self.view(image)


@dataclass(frozen=True)
class VideoEncoder(Encoder):
    prepare: VideoPreprocessor

    @classmethod
    def of_video(
        cls,
        backbone: Backbone,
        dual: Any,
        processor: Any,
        settings: DataSettings,
        image_size: int | None,
        video_views: VideoViews,
    ) -> "VideoEncoder":
        reader = views_reader(backbone.model.config, processor, settings, video_views)
        reader = replace(reader, image_size=image_size or reader.image_size)
        return cls(backbone, VideoPreprocessor(reader, crops=video_views.crops), dual)

    @property
    def clips_at_once(self) -> int:
        reader, config = self.prepare.reader, self.backbone.model.config
        tokens = reader.num_frames // config.tubelet_size * (reader.image_size // config.patch_size) ** 2
        return max(1, TOKENS_AT_ONCE // tokens)

    @property
    def batch_size(self) -> int:
        return max(1, min(super().batch_size, self.clips_at_once // (self.prepare.crops * self.prepare.reader.clips)))

    def describe(self) -> str:
        reader, crops = self.prepare.reader, self.prepare.crops
        clips = "one clip" if reader.settings.spread_frames else "the middle clip"
        clips = clips if reader.clips == 1 else f"{reader.clips} clips"
        return f"{clips} of {reader.sampler.describe()}" + (f", in {crops} crops" if crops > 1 else "")

    def __call__(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        """Return each video's features, averaged over all its views, as (batch, width).

        For `dense` it is (batch, time steps, rows, columns, width), and for `tokens` (batch, crops, cells, width).
        """
        if pooling == "tokens":
            return self._each_view(pixel_values, "dense").flatten(2, -2)
        if pooling == "dense" and self.prepare.crops > 1:
            raise UsageError("Dense features are of one crop. Leave --crops out.")
        features = self._each_view(pixel_values, pooling)
        if pooling == "dense":
            return features[:, 0].flatten(1, 2)
        return F.normalize(features.mean((1, 2)), dim=1) if pooling == "aligned" else features.mean((1, 2))

    def _each_view(self, views: Tensor, pooling: str) -> Tensor:
        """Encode each view separately. The result is (batch, crops, clips, ...)."""
        settings, device, encode = self.prepare.reader.settings, self.backbone.model.device, super().__call__
        normalize = Normalize(settings.image_mean, settings.image_std).to(device)
        parts = views.flatten(0, 2).split(self.clips_at_once)
        return torch.cat([encode(normalize(clips.to(device)), pooling) for clips in parts]).unflatten(
            0, views.shape[:3]
        )


def views_reader(config: Any, processor: Any, settings: DataSettings, video_views: VideoViews) -> ViewsReader:
    """Build a reader that samples clips as in training, unless the user says otherwise. `config` is ours or stock."""
    frames = video_views.num_frames or config.num_frames
    if frames % config.tubelet_size:
        raise UsageError(f"num_frames {frames} must be a multiple of the model's tubelet size, {config.tubelet_size}.")
    settings = settings.model_copy(update={key: list(getattr(processor, key)) for key in ("image_mean", "image_std")})
    settings.read_videos_like(vars(processor))
    if not settings.has_frame_sampling:
        settings.frame_rate = PUBLISHED_FRAME_RATE
    return ViewsReader(settings, processor.crop_size["height"], frames, video_views.clips, video_views.crops == 1)
