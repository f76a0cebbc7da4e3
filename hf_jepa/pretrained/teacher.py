"""The teacher of a run: a frozen encoder whose features a student learns."""

import hashlib
import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..common.errors import UsageError
from ..data.settings import DataSettings
from ..hub.lineage import Lineage
from .encoder import READING_KEYS, Encoder
from .saved_model import SavedModel

TIMED_BATCHES, TIMED_IMAGES = 3, 8


@dataclass(frozen=True)
class Teacher:
    """It is no `nn.Module`, so it is neither sharded nor written to checkpoints. Every process holds all of it."""

    name: str
    encoder: Encoder
    pooling: str
    lineage: Lineage

    @classmethod
    def open(cls, name: str, device: torch.device, is_for_videos: bool = False) -> "Teacher":
        saved = SavedModel.find(name)
        if saved.takes_only_videos and not is_for_videos:
            raise UsageError(
                f"{name} takes videos, so it can teach only on videos. For frames, pass --data.media video."
            )
        encoder = saved.load_encoder(DataSettings(), device)
        model = encoder.backbone.model.requires_grad_(False)
        lineage = Lineage.read(saved.download(), saved.kind.model_class or type(model).__name__, saved.hub_id)
        pooling = saved.pooling(None) if saved.kind.is_our_export(saved.config) else encoder.backbone.own_pooling
        return cls(saved.name, encoder, pooling, lineage)

    @cached_property
    def image_size(self) -> int:
        return self.encoder.image_size

    @cached_property
    def width(self) -> int:
        return self.features(self._blank(1))[0].shape[-1]

    def reading(self) -> dict[str, Any]:
        """The `data.*` values with which it reads its images, unless those are plain RGB."""
        settings = self.encoder.prepare.reader.settings
        return {} if settings.is_plain_rgb else {key: getattr(settings, key) for key in READING_KEYS}

    def pixel_map(self, data: DataSettings) -> nn.Module:
        return self.encoder.pixel_map(data, self.name)

    @torch.no_grad()
    def features(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled features (batch, width), and those of the patches (batch, width, rows, columns).

        Clips have both for each frame, as (batch, frames, ...). The frames of a video model's tubelet share theirs.
        """
        backbone, pooling = self.encoder.backbone, f"{self.pooling}+dense"
        if pixel_values.ndim == 4:
            return pooled_and_grid(backbone.features(pixel_values, pooling).float())
        steps, frames = backbone.steps(pixel_values, pooling).float(), pixel_values.shape[1]
        return pooled_and_grid(steps[:, torch.arange(frames, device=steps.device) * steps.shape[1] // frames])

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.encoder.backbone.model.state_dict().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def images_per_second(self) -> float:
        """Its speed in images, or in frames of a clip."""
        images, fastest = self._blank(TIMED_IMAGES), math.inf
        for _ in range(TIMED_BATCHES):
            started = time.perf_counter()
            self.features(images)[0].cpu()  # which waits for a GPU
            fastest = min(fastest, time.perf_counter() - started)
        return TIMED_IMAGES / fastest

    def _blank(self, count: int) -> Tensor:
        channels = self.encoder.prepare.reader.settings.num_channels
        images = torch.zeros(count, channels, *[self.image_size] * 2, device=self.encoder.backbone.model.device)
        return images[None] if self.encoder.backbone.is_video else images


def pooled_and_grid(features: Tensor) -> tuple[Tensor, Tensor]:
    """Split the features of a pooling that is joined with `dense`, for square images."""
    side = math.isqrt(features.shape[-2] - 1)
    return features[..., 0, :], features[..., 1:, :].mT.unflatten(-1, (side, side))
