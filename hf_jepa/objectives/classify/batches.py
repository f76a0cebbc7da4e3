"""Supervised batches: one view of each image or clip, and the number of its class."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms import v2

from ...data.image_set import UNLABELLED
from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation
from ..shared.labels import numbered

MAGNITUDES = 11  # from 0 to 10, as in the paper


@dataclass(frozen=True)
class LabelledViews:
    augment: Augmentation
    randaugment_ops: int
    randaugment_magnitude: int
    numbers: dict[str, int]  # class ids by name

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        views = self.augment([sample.image for sample in samples], draws)
        if self.randaugment_ops:
            views = self._randaugmented(views, draws)
        labels = numbered(samples, self.numbers, UNLABELLED, "Start again, with all classes in --objective.labels.")
        return {"images": views, "labels": torch.tensor(labels)}

    def _randaugmented(self, views: Tensor, draws: Draws) -> Tensor:
        """Apply RandAugment. torchvision uses the global random generator, so that is seeded for each sample."""
        transform = v2.RandAugment(
            self.randaugment_ops, self.randaugment_magnitude, MAGNITUDES, v2.InterpolationMode.BILINEAR, fill=128
        )
        changed = []
        with torch.random.fork_rng(devices=[]):
            for view, uniform in zip(views, draws.uniform(), strict=True):
                torch.default_generator.manual_seed(int(uniform * 2**32))
                changed.append(transform(view))
        return torch.stack(changed)
