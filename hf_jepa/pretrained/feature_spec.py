"""All that decides a feature vector besides its sample. Two vectors compare only if their specs agree."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..data.settings import RECORDED_VIDEO_KEYS
from .encoder import Encoder
from .video_encoder import VideoEncoder, VideoViews

UNPOOLED_IN_TIME = ("aligned", "dense")  # the poolings to which no time pooling applies
IMAGE_READING_KEYS = ("bands", "intensity_window", "shrink_to")
VIDEO_READING_KEYS = (*RECORDED_VIDEO_KEYS, "shrink_to")


@dataclass(frozen=True)
class FeatureSpec:
    """What is None is not known, as in a file of text vectors or from an earlier release."""

    weights: float  # the sum of their sizes, which also tells a centred model from its parent
    pooling: str
    image_size: int | None = None
    reading: dict[str, Any] | None = None  # the `data.*` values that are not off
    pixels: dict[str, Any] | None = None  # the model's own resizing and normalisation
    views: dict[str, Any] = field(default_factory=dict)  # of a video, as `VideoViews` takes them

    @classmethod
    def of(cls, encoder: Encoder, pooling: str) -> "FeatureSpec":
        settings, views = encoder.prepare.as_settings(), {}
        keys = VIDEO_READING_KEYS if settings.is_video else IMAGE_READING_KEYS
        reading = {key: value for key in keys if (value := getattr(settings, key))}
        pixels = {key: getattr(settings, key) for key in ("image_mean", "image_std", "native_crop", "resizing")}
        if isinstance(encoder, VideoEncoder):
            views = asdict(replace(encoder.views, time_pooling=None) if pooling in UNPOOLED_IN_TIME else encoder.views)
        weights = sum_of_weights(encoder.dual or encoder.backbone.model)
        # As it would be read back, with lists for tuples
        return cls.from_json(cls(weights, pooling, encoder.image_size, reading, pixels, views).to_json())

    @classmethod
    def from_json(cls, text: str | bytes) -> "FeatureSpec":
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @property
    def video_views(self) -> VideoViews:
        """How its videos were read. A spec that does not say is of the mean over the middle clip."""
        earlier: dict[str, Any] = {"clips": 1, "time_pooling": None if self.pooling in UNPOOLED_IN_TIME else "mean"}
        return VideoViews(**earlier | self.views)

    def has_model_of(self, other: "FeatureSpec") -> bool:
        are_pixels_alike = self.pixels is None or self.image_size != other.image_size or self.pixels == other.pixels
        return math.isclose(self.weights, other.weights, rel_tol=1e-9) and are_pixels_alike

    def differing_flags(self, other: "FeatureSpec") -> list[str]:
        """The flags under which `other` was made otherwise, as far as this spec is known."""
        flags = [key for key in ("pooling", "image_size") if getattr(self, key) not in (None, getattr(other, key))]
        flags += [key for key in self.views if other.views and self.views[key] != other.views[key]]
        if self.reading is not None and other.reading is not None:
            keys = sorted(self.reading | other.reading)
            flags += [f"data.{key}" for key in keys if self.reading.get(key) != other.reading.get(key)]
        return flags


def sum_of_weights(model: Any) -> float:
    return math.fsum(float(tensor.detach().cpu().double().abs().sum()) for tensor in model.state_dict().values())
