"""Mixup (https://arxiv.org/abs/1710.09412), with one mixing weight for all devices in a step."""

import torch
from torch import Tensor, nn

from ...data.rng import Purpose, generator


class Mixup(nn.Module):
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
