"""SIGReg: how far a batch of embeddings is from a standard normal, along random directions."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...common.global_batch import global_mean, process_count
from ...data.rng import Purpose, generator

KNOTS, LAST_KNOT = 17, 3.0


class SigReg(nn.Module):
    """The Epps-Pulley statistic. It is about 1.05 for truly normal samples, and otherwise grows with their number."""

    directions: Tensor
    knots: Tensor
    weights: Tensor

    def __init__(self, width: int, slices: int) -> None:
        super().__init__()
        self.seed = torch.initial_seed()  # the run's seed, which is the same on every process
        knots = torch.linspace(0, LAST_KNOT, KNOTS)
        trapezoid = torch.full_like(knots, 2 * LAST_KNOT / (KNOTS - 1))  # doubled, for the knots below zero
        trapezoid[[0, -1]] /= 2
        self.register_buffer("knots", knots, persistent=False)
        self.register_buffer("weights", trapezoid * _normal_characteristic(knots), persistent=False)
        self.register_buffer("directions", torch.empty(width, slices))
        self.redraw(0)

    def redraw(self, step: int) -> None:
        """Sample the directions for `step`. This runs between steps, so a compiled forward pass needs no RNG."""
        drawn = generator(self.seed, Purpose.DIRECTIONS, step).standard_normal(self.directions.shape, dtype="float32")
        directions = F.normalize(torch.from_numpy(drawn), dim=0)
        # Only pinned memory is kept until a copy ends. Any other might be freed first, so that copy must block.
        is_cuda = self.directions.is_cuda
        self.directions.copy_(directions.pin_memory() if is_cuda else directions, non_blocking=is_cuda)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the statistic of `embeddings` (views, batch, width), averaged over views and directions."""
        # A small difference is multiplied by the batch size, which half precision would not survive.
        with torch.autocast(embeddings.device.type, enabled=False):
            angles = (embeddings.float() @ self.directions).unsqueeze(-1) * self.knots  # (views, batch, slices, knots)
            real, imaginary = global_mean(angles.cos(), 1), global_mean(angles.sin(), 1)
            error = (real - _normal_characteristic(self.knots)).square() + imaginary.square()
            return (error @ self.weights).mean() * embeddings.shape[1] * process_count()


def _normal_characteristic(knots: Tensor) -> Tensor:
    return (-knots.square() / 2).exp()
