"""The teacher of a run: a frozen image encoder whose features a student learns."""

import hashlib
import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..common.errors import UsageError
from ..data.settings import DataSettings
from ..hub.lineage import Lineage
from .encoder import READING_KEYS, Encoder, PixelMap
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
    def open(cls, name: str, device: torch.device) -> "Teacher":
        saved = SavedModel.find(name)
        if saved.kind.media(saved.config) != "image":
            raise UsageError(f"A teacher is an image model, and {name} takes videos.")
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

    def pixel_map(self, data: DataSettings) -> PixelMap:
        return self.encoder.pixel_map(data, self.name)

    @torch.no_grad()
    def features(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled features (batch, width), and those of the patches (batch, width, rows, columns)."""
        return pooled_and_grid(self.encoder.backbone.features(pixel_values, f"{self.pooling}+dense").float())

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in sorted(self.encoder.backbone.model.state_dict().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()

    def images_per_second(self) -> float:
        images, fastest = self._blank(TIMED_IMAGES), math.inf
        for _ in range(TIMED_BATCHES):
            started = time.perf_counter()
            self.features(images)[0].cpu()  # which waits for a GPU
            fastest = min(fastest, time.perf_counter() - started)
        return TIMED_IMAGES / fastest

    def _blank(self, count: int) -> Tensor:
        channels = self.encoder.prepare.reader.settings.num_channels
        return torch.zeros(count, channels, *[self.image_size] * 2, device=self.encoder.backbone.model.device)


def pooled_and_grid(features: Tensor) -> tuple[Tensor, Tensor]:
    """Split the features of a pooling that is joined with `dense`, for square images."""
    side = math.isqrt(features.shape[1] - 1)
    return features[:, 0], features[:, 1:].mT.unflatten(2, (side, side))
