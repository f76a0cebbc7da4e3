"""LeJEPA's batches: several random views of each image."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...backbones.settings import ModelSettings
from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation, Drafts, patches_of
from . import LeJepaSettings


@dataclass(frozen=True)
class ImageViews:
    """Builds a batch of `Drafts` of global and local views. Every tensor has a row for each view of each image.

    Global views that lose patches are cut down to the `kept` ones, unless a blur needs their neighbours.
    """

    settings: LeJepaSettings
    model: ModelSettings

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        settings, model = self.settings, self.model
        images, batch = [sample.image for sample in samples], dict[str, Any]()
        augment = Augmentation(model.image_size, settings)
        views = [augment.drafts(images, draws) for _ in range(settings.num_global_views)]
        if settings.num_local_views:
            close_up = settings.model_copy(update={"crop_scale": settings.local_crop_scale})
            augment = Augmentation(settings.local_size, close_up)
            batch["local"] = _joined([augment.drafts(images, draws) for _ in range(settings.num_local_views)])
        if (kept := settings.kept_patches(model)) < model.cells:
            cells = draws.uniform(settings.num_global_views, model.cells).swapaxes(0, 1).argsort()[..., :kept]
            batch["kept"] = torch.from_numpy(np.concatenate(cells))
            if not settings.gaussian_blur:
                views = [patches_of(view, own, model.patch_size) for view, own in zip(views, cells, strict=True)]
        return batch | {"global": _joined(views)}


def _joined(views: list[Drafts]) -> Drafts:
    pixels = torch.cat([view["pixels"].movedim(-3, -1) for view in views]).movedim(-1, -3)  # in their stored order
    return {name: pixels if name == "pixels" else torch.cat([view[name] for view in views]) for name in views[0]}
