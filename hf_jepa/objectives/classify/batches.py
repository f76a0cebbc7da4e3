"""Supervised batches: one view of each image or clip, and its label, with or without mixup."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from ...data.loading import Batch, Sample
from ...data.rng import Draws, Purpose, generator
from ...data.targets import Targets
from ...data.transforms import Augmentation
from ..shared.labels import check_known

MAGNITUDES = 11  # from 0 to 10, as in the paper


@dataclass(frozen=True)
class LabelledViews:
    augment: Augmentation
    randaugment_ops: int
    randaugment_magnitude: int
    targets: Targets

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        views = self.augment([sample.image for sample in samples], draws)
        if self.randaugment_ops:
            views = self._randaugmented(views, draws)
        labels = [sample.label for sample in samples]
        new = [name for label in labels for name in self.targets.unknown(label)]
        check_known(new, "Start again, with all classes in --objective.labels.")
        has_label = torch.tensor([label is not None for label in labels])
        return {"images": views, "labels": self.encoded(labels), "has_label": has_label}

    def encoded(self, labels: list[str | None]) -> Tensor:
        """Return class numbers (batch,), flags (batch, tags) or standardised numbers (batch, 1)."""
        encoded = self.targets.encode(labels)
        if self.targets.label_type == "regression":
            return torch.from_numpy((encoded - self.targets.mean) / self.targets.std).float()
        return torch.from_numpy(encoded)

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


class Mixup(nn.Module):
    """Mixup (https://arxiv.org/abs/1710.09412), with one mixing weight for all devices in a step."""

    share: Tensor  # the weight of the other sample: at most a half

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha, self.seed = alpha, torch.initial_seed()
        self.register_buffer("share", torch.empty(()))
        self.redraw(0)

    def redraw(self, step: int) -> None:
        """Sample the mixing weight for `step`. This runs between steps, so a compiled forward pass needs no RNG."""
        share = generator(self.seed, Purpose.MIXUP, step).beta(self.alpha, self.alpha)
        self.share.fill_(min(share, 1 - share))

    def forward(self, rows: Tensor) -> Tensor:
        """Blend each row with the one before it in the device's batch."""
        return rows.lerp(rows.roll(1, dims=0), self.share)
