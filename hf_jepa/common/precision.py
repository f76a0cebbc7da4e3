"""The one rule for precision, and running a frozen model in half precision only where that keeps its features."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .errors import UsageError
from .fast_attention import attend_on_cpu
from .fast_linear import FrozenBf16Linears
from .machine import Machine, asked_precision

NARROWEST_FOR_A_CPU = 256  # The small default encoders, whose rates and scores are all from fp32, lie below it.
CHECKED_SAMPLES = 2
LARGEST_ERROR = 0.032  # of those, as a share of their length: a cosine of 0.9995, so that others stay above 0.999
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def automatic_precision(machine: Machine, width: int) -> str:
    """The precision for a model of this `width`, by Accelerate's names: "bf16", "fp16", or "no" for fp32."""
    if asked := asked_precision():
        return asked
    if machine.has_gpu:
        return "bf16" if machine.fast_bf16 else "fp16"
    return "bf16" if machine.fast_bf16 and width >= NARROWEST_FOR_A_CPU else "no"


@dataclass
class Precision:
    """The arithmetic of one frozen model. Its weights stay in fp32, which is what a `dtype` of None computes in."""

    dtype: torch.dtype | None = None
    device_type: str = "cpu"
    may_fall_back: bool = True
    _checked: set[str] = field(default_factory=set, init=False)
    _linear: Callable[..., Tensor] = field(init=False)

    def __post_init__(self) -> None:
        is_fast = self.dtype == torch.bfloat16 and self.device_type == "cpu" and FrozenBf16Linears.pays()
        self._linear = FrozenBf16Linears() if is_fast else F.linear

    @classmethod
    def of(cls, model: nn.Module, bf16: bool | None) -> "Precision":
        """`bf16` is the user's choice, or None for the rule's."""
        if not isinstance(bf16, bool | None):
            raise UsageError(f"bf16 must be True, False or None, not {bf16!r}.")
        device = next(model.parameters()).device
        if bf16 is not None:
            return cls(torch.bfloat16 if bf16 else None, device.type, may_fall_back=False)
        width = max(min(weight.shape[:2]) for weight in model.parameters() if weight.ndim > 1)
        return cls(HALF_TYPES.get(automatic_precision(Machine.detect(device, 1), width)), device.type)

    def run(self, function: Callable[[Any], Tensor], batch: Any, kind: str = "") -> Tensor:
        """Apply `function` to `batch`. From the first result that overflows or strays, everything is in fp32.

        The first batch of each `kind` of feature is compared with fp32, since some kinds magnify small errors.
        """
        if self.dtype is None:
            return function(batch)
        with torch.autocast(self.device_type, self.dtype), _HalfPrecisionPass(self._linear):
            result = function(batch).float()
        is_right = not self.may_fall_back or bool(result.isfinite().all())
        if is_right and self.may_fall_back and kind not in self._checked:
            self._checked.add(kind)
            exact = function(batch[:CHECKED_SAMPLES]).flatten(1)
            errors = (result[:CHECKED_SAMPLES].flatten(1) - exact).norm(dim=1) / exact.norm(dim=1)
            is_right = bool(errors.mean() <= LARGEST_ERROR)
        if is_right:
            return result
        self.dtype, self._linear = None, F.linear
        return function(batch)


class _HalfPrecisionPass(TorchFunctionMode):
    """Amends autocast for a model of any library.

    The first layer stays in fp32: it takes small differences between pixels, and would cause most of the error.
    """

    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.linear, self.has_begun = linear, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.has_begun and function in (F.conv2d, F.conv3d, F.linear):
            self.has_begun = True
            with torch.autocast(args[0].device.type, enabled=False):
                return function(*args, **kwargs or {})
        if function is F.linear:
            function = self.linear
        elif function is F.scaled_dot_product_attention and args and args[0].is_cpu:
            function = attend_on_cpu
        return function(*args, **kwargs or {})
