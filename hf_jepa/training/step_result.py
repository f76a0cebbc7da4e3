"""The result of each step. The device decides whether a step is applied, and the host finds out later."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from ..common.console import say
from .faults import divergence
from .progress import Progress
from .settings import TrainingSettings

# fp16 needs up to 16 skipped steps to find its loss scale.
MAX_SKIPS_IN_A_ROW = 20
MAX_SKIPS_AT_THE_END = 3  # or the export would be of weights that no longer work


class StepResult(NamedTuple):
    """The metrics of one optimiser step. The device may not have computed its tensors yet."""

    step: int
    applied: Tensor
    metrics: dict[str, Tensor]
    gradient_norms: tuple[list[str], Tensor]  # of each parameter, with their names
    seconds: float  # on the host
    data_wait_seconds: float

    def non_finite_part(self) -> str:
        if not self.metrics["loss"].isfinite():
            return "the loss"
        names, norms = self.gradient_norms
        finite = norms.isfinite().tolist()
        return "the gradient's norm" if all(finite) else f"the gradient of {names[finite.index(False)]}"


def record_steps(results: list[StepResult], progress: Progress, settings: TrainingSettings) -> float:
    """Wait for the device, and add `results` to `progress`. Returns the mean seconds per step."""
    asked = time.perf_counter()
    were_applied = torch.stack([result.applied for result in results]).tolist()
    seconds = (time.perf_counter() - asked + sum(result.seconds for result in results)) / len(results)
    for result, applied in zip(results, were_applied, strict=True):
        if applied:
            progress.skips_in_a_row = 0
            progress.unlogged.add(result.metrics)
        else:
            _count_skip(result, progress, settings)
        progress.unlogged.add({"step_seconds": seconds, "data_wait_seconds": result.data_wait_seconds})
    return seconds


def _count_skip(result: StepResult, progress: Progress, settings: TrainingSettings) -> None:
    progress.skipped_steps += 1
    progress.skips_in_a_row += 1
    step = result.step
    most = min(MAX_SKIPS_AT_THE_END, step) if step == settings.max_steps else MAX_SKIPS_IN_A_ROW
    if progress.skips_in_a_row >= most:
        raise divergence(result.non_finite_part(), step - progress.skips_in_a_row + 1, step, settings)
    if progress.skips_in_a_row == 1 and not settings.fp16:
        say(f"Warning: step {step} was skipped, because {result.non_finite_part()} was not finite.")
