"""LeJEPA's batches: several random views of each image."""

from dataclasses import dataclass

import numpy as np
import torch

from ...backbones.settings import ModelSettings
from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation
from . import LeJepaSettings


@dataclass(frozen=True)
class ImageViews:
    """Builds a batch of global and local views. Every tensor's shape starts with (views, batch)."""

    settings: LeJepaSettings
    model: ModelSettings

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        settings, model = self.settings, self.model
        images = [sample.image for sample in samples]

        def views(count: int, augment: Augmentation) -> torch.Tensor:
            return torch.stack([augment(images, draws) for _ in range(count)])

        batch = {"global": views(settings.num_global_views, Augmentation(model.image_size, settings))}
        if settings.num_local_views:
            close_up = settings.model_copy(update={"crop_scale": settings.local_crop_scale})
            batch["local"] = views(settings.num_local_views, Augmentation(settings.local_size, close_up))
        if (kept := settings.kept_patches(model)) < model.cells:
            cells = draws.uniform(settings.num_global_views, model.cells).swapaxes(0, 1).argsort()
            batch["kept"] = torch.from_numpy(np.ascontiguousarray(cells[..., :kept]))
        return batch
