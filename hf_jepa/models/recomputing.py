"""Saving memory by computing cheap activations again in the backward pass."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

Output = TypeVar("Output")


def chained(
    cheap: Callable[[Tensor], Tensor], layer: Callable[[Tensor], Output], values: Tensor, recomputes: bool
) -> Output:
    """Return `layer(cheap(values))`. If it `recomputes`, autograd does not keep the tensor between them."""
    between = cheap(values)
    if not (recomputes and between.requires_grad):
        return layer(between)
    address, values = between.data_ptr(), values.detach()
    with saved_tensors_hooks(
        lambda saved: (saved.shape, saved.stride()) if saved.data_ptr() == address else saved.detach(),
        lambda kept: kept if isinstance(kept, Tensor) else cheap(values).as_strided(*kept),
    ):
        return layer(between)
