"""Making one vector of a clip's features at each moment, so that it keeps what is seen and how that changes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

PARTS = 4  # of a clip, in order. Faster changes than they can show are mostly noise.
MOTION_SHARE = 0.5  # the size of the changes, beside that of the mean
STILL_SHARE = 0.02  # Changes below this share of the mean are a codec's noise, and are not magnified to that size.
TINY = 1e-12


def pool_time(steps: Tensor, time_pooling: str) -> Tensor:
    """Pool the features `steps` (batch, steps, ..., width) of clips over time.

    `mean` gives (batch, ..., width). `both` gives the features of each quarter of the clip side by side, with their
    differences from the mean scaled to a fixed size, as slight motion would otherwise be lost beside what stays still.
    `motion` gives only those differences.
    """
    steps = steps.float().movedim(1, -2)
    mean = steps.mean(dim=-2, keepdim=True)
    if time_pooling == "mean":
        return mean.flatten(-2)
    changes = (_smoothing(steps.shape[-2]).to(steps.device) @ (steps - mean)).float()
    power = mean.square().sum(dim=-1, keepdim=True)
    change_power = changes.square().sum(dim=(-2, -1), keepdim=True) / PARTS
    motion = changes * MOTION_SHARE * (power / (change_power + STILL_SHARE**2 * power + TINY)).sqrt()
    return (motion if time_pooling == "motion" else mean + motion).flatten(-2)


def narrowed(both: Tensor, time_pooling: str) -> Tensor:
    """Turn vectors (..., PARTS * width) of the time pooling `both` into those of `time_pooling`."""
    if time_pooling == "both":
        return both
    parts = both.unflatten(-1, (PARTS, -1))
    mean = parts.mean(dim=-2, keepdim=True)
    return (mean if time_pooling == "mean" else parts - mean).flatten(-2)


def by_frame(function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
    """Apply a function of a batch of images to each frame of `clips` (batch, frames, ...)."""
    return function(clips.flatten(0, 1)).unflatten(0, (-1, clips.shape[1]))


def _smoothing(steps: int) -> Tensor:
    """The matrix (PARTS, steps) that keeps the slowest cosine waves in a series, and reads them in each part."""
    frequencies = torch.arange(1, min(PARTS, steps))

    def waves(count: int) -> Tensor:
        return torch.cos(math.pi * frequencies[:, None] * (torch.arange(count) + 0.5) / count)

    return waves(PARTS).T @ waves(steps) * 2 / steps
