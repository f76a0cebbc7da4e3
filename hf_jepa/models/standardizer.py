"""Standardising prediction targets, to remove the part that position alone explains."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
EPSILON = 1e-5


class TargetStandardizer(nn.Module):
    """Standardises each position and channel, so that predicting a position's usual features earns nothing.

    It uses running statistics, moved once per step. The batch's own would make accumulation inexact.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, cells: int, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(cells, width))
        self.register_buffer("variance", torch.ones(cells, width))

    def forward(self, features: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Standardised `features` (batch, cells, width), and the statistics that `update` needs."""
        offset = features - self.mean
        statistics = {"offset": offset.mean(dim=0), "squared_offset": offset.square().mean(dim=0)}
        return offset * (self.variance + EPSILON).rsqrt(), statistics

    def update(self, statistics: Mapping[str, Tensor], step: int) -> None:
        weight = max(1 - MOMENTUM, 1 / step)  # a plain mean at first, so that the starting values do not linger
        shift = weight * statistics["offset"]
        self.mean += shift
        # The variance of old and new samples together, which also holds for batches of one.
        self.variance.lerp_(statistics["squared_offset"], weight).sub_(shift.square()).clamp_(min=0)
