"""The prior's batches: a view of each image or its cached slots, its class, and the noise of its loss."""

from dataclasses import dataclass

import numpy as np
import torch

from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ..shared.labels import numbered
from .views import fixed_view


@dataclass(frozen=True)
class LabelledSlots:
    image_size: int
    views: range
    numbers: dict[str, int]  # class ids by name
    label_dropout: float
    noise_shape: tuple[int, int, int]  # repeats, slots, channels
    are_cached: bool = False

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        chosen = zip(samples, (draws.uniform() * len(self.views)).astype(int).tolist(), strict=True)
        if self.are_cached:
            batch = {"slots": torch.stack([sample.image[view] for sample, view in chosen])}
        else:
            views = [fixed_view(sample.image, self.image_size, self.views[view]) for sample, view in chosen]
            batch = {"images": torch.stack(views)}
        labels = np.array(numbered(samples, self.numbers, len(self.numbers), "Shuffle it."))
        return batch | {
            "labels": torch.from_numpy(np.where(draws.uniform() < self.label_dropout, len(self.numbers), labels)),
            "noise": torch.from_numpy(draws.normal(*self.noise_shape)),
            "times": torch.from_numpy(draws.uniform(*self.noise_shape[:2])).float(),
        }
