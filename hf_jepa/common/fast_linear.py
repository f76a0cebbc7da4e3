"""Linear layers through oneDNN, on the CPUs where torch's own choice of library is slow.

In fp32 torch multiplies with MKL, which runs at about half of oneDNN's speed on AMD's processors with AVX-512.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# In multiplications. Below these, a call costs more than it saves; a weight's gradient must be transposed first.
SMALLEST_PRODUCT, SMALLEST_TRANSPOSED_PRODUCT = 2**22, 2**26


def prefers_onednn() -> bool:
    """Whether to use oneDNN. It is decided by the CPU's name and not by timing, so that runs are reproducible."""
    cpu = torch.cpu.get_capabilities()
    pays = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False) and torch.backends.mkl.is_available()
    return torch.backends.mkldnn.is_available() and os.environ.get("HF_JEPA_ONEDNN", "1" if pays else "0") == "1"


def use_fast_linears(model: nn.Module) -> None:
    """Switch the linear layers of `model` to oneDNN on CPUs where it is faster. Results differ only in rounding."""
    if prefers_onednn():
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = OneDnnLinear


def onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `rows @ weight.T + bias` with oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class FrozenBf16Linears:
    """A stand-in for `linear` under autocast, which converts each weight only once. They must never change."""

    def __init__(self) -> None:
        self._packed: dict[Tensor, Tensor] = {}

    @staticmethod
    def pays() -> bool:
        return prefers_onednn() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        is_large = input.numel() * len(weight) >= SMALLEST_PRODUCT
        is_plain = isinstance(weight, nn.Parameter) and weight.ndim == 2 and not torch.is_grad_enabled()
        if not (is_large and is_plain and torch.is_autocast_enabled("cpu")):  # A model may want a layer exact.
            return F.linear(input, weight, bias)
        rows = input.reshape(-1, input.shape[-1]).bfloat16()
        if weight not in self._packed:
            self._packed[weight] = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), len(rows))
        result = onednn_product(rows, self._packed[weight], None if bias is None else bias.bfloat16())
        return result.view(*input.shape[:-1], -1)


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_plain = input.is_cpu and input.dtype == self.weight.dtype == torch.float32
        is_large = input.numel() * self.out_features >= SMALLEST_PRODUCT
        if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or not (is_plain and is_large):
            return super().forward(input)
        rows = input.reshape(-1, self.in_features)
        return _Product.apply(rows, self.weight, self.bias).view(*input.shape[:-1], -1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return onednn_product(rows, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            onednn_product(gradient, weight.T) if for_rows else None,
            _weight_gradient(gradient, rows) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )


def _weight_gradient(gradient: Tensor, rows: Tensor) -> Tensor:
    if rows.numel() * gradient.shape[1] < SMALLEST_TRANSPOSED_PRODUCT:
        return gradient.T @ rows
    # The first factor is copied, so it should be the narrower.
    if gradient.shape[1] <= rows.shape[1]:
        return onednn_product(gradient.T, rows.T)
    return onednn_product(rows.T, gradient.T).T
