"""The exponential moving average of a model's weights."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ...common.batch_norm import shared_batch_norms
from ..sharding import local_shard

Model = TypeVar("Model", bound=nn.Module)


def frozen_copy(model: Model) -> Model:
    """Copy `model` to start an EMA. The copy must stay in fp32: in bf16 a small update rounds to nothing."""
    return copy.deepcopy(model).float().requires_grad_(False).eval()


@torch.no_grad()
def update_ema(model: nn.Module, average: nn.Module, share: Tensor) -> None:
    """Move `average` towards `model` by `share`, which is 1 - momentum as a tensor on the device."""
    weights = zip(average.parameters(), model.parameters(), strict=True)
    pairs: list[tuple[Tensor, Tensor]] = [pair for pair in weights if pair[1].requires_grad]
    for copied, norm in zip(*(shared_batch_norms(each).values() for each in (average, model)), strict=True):
        pairs += [(copied.running_mean, norm.running_mean), (copied.running_var, norm.running_var)]
    if pairs:
        old, new = ([local_shard(weight) for weight in each] for each in zip(*pairs, strict=True))
        torch._foreach_lerp_(old, new, [share] * len(old))


def share_frozen_weights(model: nn.Module, average: nn.Module) -> None:
    """Free the average's copies of the weights that never change."""
    for weight, copied in zip(model.parameters(), average.parameters(), strict=True):
        if not weight.requires_grad and type(weight.data) is Tensor and torch.equal(weight, copied):
            copied.data = weight.data


class CastWeights:
    """Inside this context, linear layers hold the low-precision weights that autocast would make in every pass."""

    def __init__(self, models: list[nn.Module], dtype: torch.dtype) -> None:
        linears = [layer for model in models for layer in model.modules() if isinstance(layer, nn.Linear)]
        self.weights: list[Tensor] = list(nn.ModuleList(linears).parameters())
        self.set_aside = [torch.empty_like(weight, dtype=dtype) for weight in self.weights]

    @classmethod
    def for_run(cls, averages: list[nn.Module], accelerator: Accelerator) -> AbstractContextManager[None]:
        """A `CastWeights` for the EMA models, or a no-op. Without accumulation, autocast casts only once anyway."""
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)
        if dtype is None or accelerator.gradient_accumulation_steps == 1 or accelerator.is_fsdp2:
            return nullcontext()
        return cls(averages, dtype)

    def __enter__(self) -> None:
        if self.weights:
            torch._foreach_copy_(self.set_aside, self.weights)
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        for number, weight in enumerate(self.weights):
            weight.data, self.set_aside[number] = self.set_aside[number], weight.data
