"""Attention by plain matrix products, where that is faster on a CPU than torch's fused kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .fast_linear import prefers_onednn

SHORT_SEQUENCE = 64  # tokens
LONGEST_SEQUENCE, LONGEST_TRAINED_SEQUENCE = 2048, 320  # The scores of longer ones would take too much memory.
SCORES_AT_ONCE = 2**20  # which stay in the cache


def use_fast_attention(model: nn.Module) -> None:
    """Switch our attention layers in `model`, which must stay on the CPU. Results differ only in rounding."""
    for module in model.modules():
        if getattr(module, "has_replaceable_attend", False):
            vars(module)["attend"] = attend_on_cpu


def attend_on_cpu(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """A stand-in for `scaled_dot_product_attention`."""
    scale = options.get("scale") or query.shape[-1] ** -0.5
    others = [*more, *(each for name, each in options.items() if name != "scale")]  # such as a mask or dropout
    is_plain = not any(isinstance(each, Tensor) or each for each in others)
    length, longest = key.shape[-2], LONGEST_TRAINED_SEQUENCE if query.requires_grad else LONGEST_SEQUENCE
    if is_plain and value.dtype == torch.bfloat16 and length <= longest and prefers_onednn():
        # The fused kernel does not use these processors' bf16, and takes two to three times as long.
        rows = max(1, SCORES_AT_ONCE // (query.shape[1:-1].numel() * length))
        parts = zip(query.split(rows), key.split(rows), value.split(rows), strict=True)
        return torch.cat([_in_bf16(*part, scale) for part in parts])
    if is_plain and query.requires_grad and length <= SHORT_SEQUENCE:  # which trains up to twice as fast
        with torch.autocast("cpu", enabled=False):
            dtype = torch.promote_types(value.dtype, torch.float32)
            scores = query.to(dtype) @ key.to(dtype).contiguous().mT * scale
            return (scores.softmax(dim=-1) @ value.to(dtype)).to(value.dtype)
    return F.scaled_dot_product_attention(query, key, value, *more, **options)


def _in_bf16(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    # What all keys share cancels in the softmax, but it would make the scores so large that bf16 blurs them.
    key = key - key.detach().mean(dim=-2, keepdim=True)
    return ((query * scale) @ key.mT).softmax(dim=-1) @ value
