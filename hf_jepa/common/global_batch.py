"""Differentiable mean and gather over all processes, for losses that compare samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

_pretended = 0  # the number of processes, during a rehearsal


@contextmanager
def pretending(processes: int) -> Iterator[None]:
    """Give the shapes of a run on so many `processes`, and exchange nothing. That is for rehearsing a step."""
    global _pretended
    _pretended = processes
    try:
        yield
    finally:
        _pretended = 0


def process_count() -> int:
    if _pretended:
        return _pretended
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def global_mean(values: Tensor, dim: int) -> Tensor:
    """Average over `dim` and over all processes, whose batches must be equally large.

    Once the trainer has averaged the processes' gradients, they are those of one process with the whole batch.
    """
    mean = values.mean(dim)
    return _MeanOverProcesses.apply(mean) if process_count() > 1 and not _pretended else mean


def process_rank() -> int:
    return distributed.get_rank() if process_count() > 1 and not _pretended else 0


def gathered(rows: Tensor, with_gradient: bool) -> Tensor:
    """Concatenate all processes' rows in rank order. `with_gradient` sums each row's gradient over the processes."""
    rows = rows if with_gradient else rows.detach()
    if _pretended:
        return torch.cat([rows] * _pretended)
    return rows if process_count() == 1 else _Gather.apply(rows)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own, memory_format=torch.contiguous_format) for _ in range(process_count())]
        distributed.all_gather(parts, own.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)  # Gloo has no reduce-scatter.
        return total.chunk(process_count())[process_rank()]


class _MeanOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor) -> Tensor:
        total = own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total / process_count()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _MeanOverProcesses.forward(ctx, gradient)
