"""Muon: momentum whose singular values are evened out, so that rare directions learn as fast as common ones.

`torch.optim.Muon` always works in bf16, which many CPUs only emulate, takes one matrix at a time, and cannot skip a
step on the device.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..sharding import shard_like, whole

ITERATIONS = 5
COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Keller Jordan's, which take singular values to between 0.7 and 1.2
LONG_ASPECT = 2  # From here on, it is cheaper to iterate on a matrix's Gram matrix.
ADAM_UPDATE_SIZE = 0.2  # the usual root mean square, so that one learning rate suits both


class Muon(torch.optim.AdamW):
    """Muon for the matrices of groups that have weight decay, with the first beta as momentum. AdamW for the rest."""

    found_inf: Tensor | None = None
    in_bf16 = False  # whether it orthogonalises in bf16; the weights and the momentum never are

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if group["decays"] and len(parameter) > 1 and parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for matrices in by_shape.values():
                self._step_alike(matrices, group)
        super().step()

    def _step_alike(self, parameters: list[Any], group: dict[str, Any]) -> None:
        applied = parameters[0].grad.new_ones(()) if self.found_inf is None else 1 - self.found_inf
        momentum = group["betas"][0]
        directions = []
        for parameter in parameters:
            gradient, parameter.grad = parameter.grad.nan_to_num_(0, 0, 0).mul_(applied), None  # so AdamW skips it
            if not (state := self.state[parameter]):
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].mul_(1 - applied * (1 - momentum)).add_(gradient, alpha=1 - momentum)
            directions.append(whole(gradient.lerp_(state["momentum"], momentum)).flatten(1))  # Nesterov's look ahead

        rate = applied * group["lr"]
        updates = orthogonalized(torch.stack(directions), self.in_bf16)
        updates *= rate * ADAM_UPDATE_SIZE * max(directions[0].shape) ** 0.5
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.mul_(1 - rate * group["weight_decay"]).sub_(
                shard_like(update.reshape(parameter.shape), parameter)
            )


def orthogonalized(matrices: Tensor, in_bf16: bool = False) -> Tensor:
    """Approximately orthogonalise `matrices` (count, rows, columns) by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT, in_bf16).mT
    result = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if in_bf16:
        result = result.bfloat16()
    elif result.shape[2] >= LONG_ASPECT * result.shape[1]:  # In bf16 this would be unstable.
        return _inverse_root(result @ result.mT) @ result
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(ITERATIONS):
        gram = result @ result.mT
        result = result.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result.to(matrices.dtype)


def _inverse_root(gram: Tensor) -> Tensor:
    """The product of the factors by which the iteration would multiply a matrix that has this `gram` matrix."""
    linear, cubic, quintic = COEFFICIENTS

    def factor_for(gram: Tensor) -> Tensor:
        factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal(dim1=1, dim2=2).add_(linear)
        return factor

    product = factor = factor_for(gram)
    for _ in range(ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = factor_for(gram)
        product = factor @ product
    return product
