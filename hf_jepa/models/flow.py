"""Flow matching, for the decoder of pixels and for the prior's head. Time runs from noise at 0 to data at 1."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Velocity = Callable[[Tensor, Tensor], Tensor]  # of points (batch, ...) and their times (batch,)

LAST_STEP = 0.04  # The stochastic sampler takes it without noise.
FREQUENCIES = 128


def flow_loss(velocity: Velocity, data: Tensor, noise: Tensor, times: Tensor) -> Tensor:
    between = noise.lerp(data, times.view(-1, *[1] * (data.ndim - 1)))
    return (velocity(between, times).float() - (data - noise)).square().mean()


def normal_noise(shape: tuple[int, ...], device: torch.device, generator: torch.Generator | None) -> Tensor:
    """Standard normal noise. It is drawn on the CPU, so that a seed gives the same values on any device."""
    return torch.randn(shape, generator=generator).to(device)


def euler_sample(velocity: Velocity, noise: Tensor, steps: int) -> Tensor:
    points = noise
    for step in range(steps):
        points = points + velocity(points, points.new_full((len(points),), step / steps)) / steps
    return points


def stochastic_sample(
    velocity: Velocity, noise: Tensor, steps: int, temperature: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """Sample by Euler-Maruyama, with drift v + (1 - t) x score. `temperature` scales only the injected noise."""
    points, length = noise, (1 - LAST_STEP) / (steps - 1)
    for time in (step * length for step in range(steps - 1)):
        drift = (1 + time) * velocity(points, points.new_full((len(points),), time)) - points
        kick = normal_noise(points.shape, points.device, generator)
        points = points + drift * length + temperature * (2 * (1 - time) * length) ** 0.5 * kick
    return points + LAST_STEP * velocity(points, points.new_full((len(points),), 1 - LAST_STEP))


def guided(velocity: Velocity, guidance: float) -> Velocity:
    """Add classifier-free guidance to `velocity`, which takes a doubled batch: conditional, then unconditional.

    A `guidance` of 1 gives the conditional velocity unchanged.
    """

    def pushed(points: Tensor, times: Tensor) -> Tensor:
        given, free = velocity(torch.cat([points, points]), torch.cat([times, times])).float().chunk(2)
        return free + guidance * (given - free)

    return pushed


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(SmallLinear(2 * FREQUENCIES, width), nn.SiLU(), SmallLinear(width, width))

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * 10000 ** -(torch.arange(FREQUENCIES, device=times.device) / FREQUENCIES)
        return self.mlp(torch.cat([angles.cos(), angles.sin()], dim=1).to(next(self.parameters()).dtype))


class Modulation(nn.Module):
    """AdaLN shifts, scales and gates from a condition. They start at zero, so a new block is the identity."""

    def __init__(self, width: int, parts: int) -> None:
        super().__init__()
        self.linear, self.parts = ZeroLinear(width, parts * width), parts

    def forward(self, condition: Tensor) -> tuple[Tensor, ...]:
        return self.linear(nn.functional.silu(condition)).chunk(self.parts, dim=-1)


def modulated(normalised: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return normalised * (1 + scale) + shift


class ZeroLinear(nn.Linear):
    """A linear layer that is initialised to zero."""


class SmallLinear(nn.Linear):
    """A linear layer initialised with a standard deviation of 0.02. The generative models' others use Xavier."""
