"""A saved encoder that reads videos, whole or frame by frame, and how a video is cut into clips and crops for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ..backbones.backbone import Backbone
from ..backbones.settings import FRAMES_OF_A_CLIP, LONGEST_CLIP_SECONDS, TIME_POOLINGS
from ..common.errors import UsageError
from ..data.reading import CENTRE
from ..data.settings import DataSettings
from ..data.table import Item
from ..data.transforms import Normalize, clip_views, without_far_ends
from ..data.video.reading import ClipReader
from ..hub.files import CLIPS_KEY, RUN_ID_KEY, WINDOW_KEY
from ..models.time_pooling import by_frame
from .encoder import LARGEST_BATCH, Encoder, Preprocessor, features_of

PUBLISHED_FRAME_RATE = 4.0  # for a video model that does not record its own
MAX_VIEWS = 256
HARMLESS = (("clips", 1), ("crops", 1))
MAX_COVERING_CLIPS = 8
FAR_LONGER = 3  # than the labelled clips
SHRUNK_SIDE = 448  # Several clips of a large video would fill the memory before they are cropped.

Videos = Tensor | Sequence[Tensor]  # each (crops, clips, frames, 3, size, size); a list if their clips differ in number


@dataclass(frozen=True)
class VideoViews:
    """The views to take of a video: `clips` clips of `num_frames` frames, each in `crops` crops. None is automatic."""

    clips: int | None = None
    crops: int = 1
    num_frames: int | None = None
    time_pooling: str | None = None

    def __post_init__(self) -> None:
        if any(count is not None and count < 1 for count in (self.clips, self.crops, self.num_frames)):
            raise UsageError("clips, crops and num_frames must be at least 1.")
        if (self.clips or 1) * self.crops > MAX_VIEWS:
            raise UsageError(f"clips x crops must be at most {MAX_VIEWS}.")
        if self.time_pooling not in (*TIME_POOLINGS, None):
            raise UsageError(f"time_pooling must be one of {', '.join(TIME_POOLINGS)}, not {self.time_pooling!r}.")
        if self.time_pooling == "motion" and self.num_frames == 1:
            raise UsageError("One frame has no motion. Raise num_frames.")

    def given(self) -> list[str]:
        """The names of the values that would make no sense for an image."""
        return [name for name, value in vars(self).items() if value is not None and (name, value) not in HARMLESS]


@dataclass(frozen=True)
class ViewsReader(ClipReader):
    """Reads a video as its clips one after another, (clips * frames, 3, height, width)."""

    clips: int | None = None  # None takes as many as cover the video, up to `MAX_COVERING_CLIPS`.
    is_for_centre_crop: bool = True
    fitted_seconds: float | None = None  # the usual length of the clips that a classifier on it was fitted to

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        clips = self.read_clips(item, where[0])
        if self.is_for_centre_crop:  # here, because the pipelines crop with a stock processor
            clips = [without_far_ends(clip, self.image_size) for clip in clips]
        size = list(clips[0].shape[-2:])
        return torch.cat([clip if list(clip.shape[-2:]) == size else TF.resize(clip, size) for clip in clips])

    def parts(self, length: int, video_rate: float) -> list[tuple[int, int]]:
        fitted = max(1, round((self.fitted_seconds or 0) * video_rate))
        is_fitted_faster = self.sampler.spread or fitted < self.sampler.window(video_rate)
        if self.fitted_seconds and is_fitted_faster and length > FAR_LONGER * fitted:  # Motion must look as it did.
            count = min(MAX_COVERING_CLIPS, length // fitted)
            return [((2 * number + 1) * length // (2 * count) - fitted // 2, fitted) for number in range(count)]
        count = self.clips or min(MAX_COVERING_CLIPS, self.sampler.clips_to_cover(length, video_rate))
        return self.sampler.segments(length, video_rate, count)

    def short_side(self, clips: int) -> int:
        if self.settings.shrink_to or self.clips or clips == 1:
            return self.settings.shrink_to
        return max(SHRUNK_SIDE, 2 * self.image_size)

    def describe(self) -> str:
        sampler = self.sampler
        if self.fitted_seconds:
            longer = f"up to {MAX_COVERING_CLIPS} clips as long as the labelled ones"
            return f"{sampler.frames} frames, or of a far longer one {longer}"
        if self.clips is None and not sampler.spread:
            short = ", or faster in a video that is too short for that" if self.stretches else ""
            return f"clips of {sampler.describe()}{short}; as many as cover it, up to {MAX_COVERING_CLIPS}"
        if self.clips in (None, 1):
            return f"{'one clip' if sampler.spread else 'the middle clip'} of {sampler.describe()}"
        return f"{self.clips} clips of {sampler.describe()}"


@dataclass(frozen=True)
class VideoPreprocessor(Preprocessor):
    reader: ViewsReader
    crops: int = 1

    def view(self, image: Tensor) -> Tensor:
        """Return a video's views as (crops, clips, frames, 3, size, size), before normalisation."""
        crops = torch.stack(clip_views(image, self.reader.image_size, self.crops))
        return crops.unflatten(1, (-1, self.reader.num_frames))

    def __call__(self, image: Tensor) -> Tensor:
        """Return a video's views as uint8. They are normalised later, on the device, because clips are large."""
        return self.view(image)


@dataclass(frozen=True)
class VideoEncoder(Encoder):
    """Its backbone is a video model's, or an image model's, which reads each frame by itself."""

    prepare: VideoPreprocessor
    normalize: nn.Module = field(kw_only=True)  # from a batch of 8-bit frames to `pixel_values`
    time_pooling: str = field(kw_only=True)

    @classmethod
    def of_video(
        cls,
        backbone: Backbone,
        dual: Any,
        config: Mapping[str, Any],
        processor: Any,
        settings: DataSettings,
        image_size: int | None,
        views: VideoViews,
    ) -> "VideoEncoder":
        """Wrap a model that has a video processor. `config` is that of the whole saved model."""
        reader = views_reader(backbone.model.config, config, processor, settings, views)
        reader = replace(reader, image_size=image_size or reader.image_size)
        return cls(
            backbone,
            VideoPreprocessor(reader, crops=views.crops),
            dual,
            normalize=Normalize(reader.settings.image_mean, reader.settings.image_std),
            time_pooling=views.time_pooling or own_time_pooling(config, backbone.is_video),
        )

    @classmethod
    def of_frames(
        cls, frames: Encoder, name: str, config: Mapping[str, Any], settings: DataSettings, views: VideoViews
    ) -> "VideoEncoder":
        """Wrap the image encoder `frames`, whose `config` says how it reads clips if it was trained on some."""
        own, recorded = frames.prepare.as_settings(), config.get(CLIPS_KEY, {})
        if own.num_channels != 3 or own.high_precision or own.bands or own.native_crop:
            raise UsageError(f"{name} cannot read videos, as it was not trained on whole 8-bit RGB images.")
        settings = settings.model_copy(update={"image_mean": own.image_mean, "image_std": own.image_std})
        settings.read_videos_like(recorded)
        count = views.num_frames or recorded.get("num_frames", FRAMES_OF_A_CLIP)
        if not settings.has_frame_sampling:
            settings.frame_rate = count / LONGEST_CLIP_SECONDS
        reader = ViewsReader(settings, frames.image_size, count, True, views.clips, views.crops == 1)
        return cls(
            frames.backbone,
            VideoPreprocessor(reader, crops=views.crops),
            frames.dual,
            normalize=frames.pixel_map(frames.prepare.reader.settings, name),
            time_pooling=views.time_pooling or own_time_pooling(config, is_video_model=False),
        )

    @property
    def views(self) -> VideoViews:
        reader = self.prepare.reader
        return VideoViews(reader.clips, self.prepare.crops, reader.num_frames, self.time_pooling)

    @property
    def clips_at_once(self) -> int:
        reader, config = self.prepare.reader, self.backbone.model.config
        return self.inputs_at_once(reader.num_frames // getattr(config, "tubelet_size", 1) * reader.image_size**2)

    @property
    def batch_size(self) -> int:
        views = self.prepare.crops * (self.prepare.reader.clips or 1)
        return max(1, min(LARGEST_BATCH, self.clips_at_once // views))

    def describe(self) -> str:
        crops = self.prepare.crops
        return self.prepare.reader.describe() + (f", in {crops} crops" if crops > 1 else "")

    def pixel_map(self, data: DataSettings, model_name: str) -> nn.Module:
        return self.normalize

    def __call__(self, pixel_values: Videos, pooling: str = "mean") -> Tensor:
        """Return each video's features, averaged over all its views, as (batch, width).

        For `dense` it is (batch, time steps, rows, columns, width), and for `tokens` (batch, crops, cells, width).
        Those two must be of one shape for all videos, so they are of the middle clip unless `clips` was given.
        """
        if pooling == "dense" and self.prepare.crops > 1:
            raise UsageError("Dense features are of one crop. Leave --crops out.")

        def encode(clips: Tensor) -> Tensor:
            asked = "dense" if pooling == "tokens" else pooling
            features = partial(features_of, self.dual, self.backbone, pooling=asked, time_pooling=self.time_pooling)
            return self.run(features, clips, f"{asked} {self.time_pooling}")

        if pooling not in ("dense", "tokens"):
            features = self.averaged(pixel_values, encode)
            return F.normalize(features, dim=1) if pooling == "aligned" else features
        if self.prepare.reader.clips is None:
            pixel_values = [video[:, video.shape[1] // 2, None] for video in pixel_values]
        grids = torch.stack(self._each_view(pixel_values, encode))
        return grids.flatten(2, -2) if pooling == "tokens" else grids[:, 0].flatten(1, 2)

    def averaged(self, videos: Videos, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a `function` of normalised clips to every view of each video, and take each video's mean."""
        return torch.stack([each.mean(dim=(0, 1)) for each in self._each_view(videos, function)])

    @torch.no_grad()
    def _each_view(self, videos: Videos, function: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The result for each video is (crops, clips, ...)."""
        device = self.backbone.model.device
        normalize, views = self.normalize.to(device), torch.cat([video.flatten(0, 1) for video in videos])
        parts = [function(by_frame(normalize, clips.to(device))) for clips in views.split(self.clips_at_once)]
        shapes = [video.shape[:2] for video in videos]
        by_video = torch.cat(parts).split([shape.numel() for shape in shapes])
        return [each.unflatten(0, shape) for each, shape in zip(by_video, shapes, strict=True)]


def own_time_pooling(config: Mapping[str, Any], is_video_model: bool) -> str:
    """The time pooling with which a saved model was scored. A download has none, and keeps motion."""
    if CLIPS_KEY in config:
        return config[CLIPS_KEY]["time_pooling"]
    return "mean" if is_video_model and RUN_ID_KEY in config else "both"


def views_reader(
    encoder_config: Any, config: Mapping[str, Any], processor: Any, settings: DataSettings, views: VideoViews
) -> ViewsReader:
    """Build a reader that samples clips as in training, unless the user says otherwise."""
    frames = views.num_frames or config.get(CLIPS_KEY, {}).get("num_frames") or encoder_config.num_frames
    if frames % (tubelet := getattr(encoder_config, "tubelet_size", 1)):
        raise UsageError(f"num_frames {frames} must be a multiple of the model's tubelet size, {tubelet}.")
    settings = settings.model_copy(update={key: list(getattr(processor, key)) for key in ("image_mean", "image_std")})
    settings.read_videos_like(vars(processor))
    if not settings.has_frame_sampling:
        settings.frame_rate = PUBLISHED_FRAME_RATE
    # A number of clips asks for the published protocol, and an export that records none was scored by it.
    stretches = config.get(CLIPS_KEY, {}).get("stretches", views.clips is None and RUN_ID_KEY not in config)
    reader = ViewsReader(settings, processor.crop_size["height"], frames, stretches, views.clips, views.crops == 1)
    return reader if views.clips else replace(reader, fitted_seconds=config.get(WINDOW_KEY))
