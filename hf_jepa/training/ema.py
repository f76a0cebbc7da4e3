"""The exponential moving average of a model's weights."""

import copy
from typing import TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def frozen_copy(model: Model) -> Model:
    """The starting point of an average. It must stay in fp32: in bf16 a small step rounds to nothing."""
    return copy.deepcopy(model).float().requires_grad_(False).eval()


@torch.no_grad()
def update_ema(model: nn.Module, average: nn.Module, momentum: float) -> None:
    torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 1 - momentum)
