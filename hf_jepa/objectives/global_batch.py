"""Statistics of the batch of all processes, for losses that compare samples."""

from typing import Any

import torch
from torch import Tensor, distributed


def process_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def global_mean(values: Tensor, dim: int) -> Tensor:
    """Over `dim` and the processes, whose batches are equally large.

    Once the trainer has averaged the processes' gradients, they are those of one process with the whole batch.
    """
    mean = values.mean(dim)
    return _MeanOverProcesses.apply(mean) if process_count() > 1 else mean


class _MeanOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        total = own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total / process_count()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _MeanOverProcesses.forward(ctx, gradient)
