"""Checks that refuse an objective which would silently train wrongly, or fail deep inside a step."""

from collections import Counter
from typing import Any

import torch

from ..common.batch_norm import SharedBatchNorm
from ..common.errors import UsageError
from .objective import Loss, Objective, ParameterGroup

RESERVED_METRICS = {  # which the trainer logs itself
    *("step", "epoch", "loss", "grad_norm", "learning_rate", "weight_decay", "ema_momentum", "skipped_steps"),
    *("unreadable_images", "step_seconds", "data_wait_seconds", "images_per_second", "peak_memory_gb"),
}


def check_objective(objective: Objective, groups: list[ParameterGroup]) -> None:
    for model, average in objective.ema_pairs():
        shapes = [[weight.shape for weight in each.parameters()] for each in (model, average)]
        if shapes[0] != shapes[1] or any(weight.requires_grad for weight in average.parameters()):
            raise UsageError("ema_pairs: give each trained module, then a deep copy with requires_grad_(False).")
        if not set(average.parameters()) <= set(objective.parameters()):
            raise UsageError("ema_pairs: keep each average as an attribute of the objective, so that it is saved.")
        layers = (layer for layer in average.modules() if not isinstance(layer, SharedBatchNorm))
        if any(getattr(layer, "track_running_stats", False) for layer in layers):
            raise UsageError("ema_pairs: running statistics are not averaged. Pass track_running_stats=False.")
    grouped = Counter(weight for group in groups for weight in group.parameters)
    for name, weight in objective.named_parameters():
        if weight.requires_grad and grouped[weight] != 1:
            raise UsageError(f"parameter_groups: {name} is in {grouped[weight]} groups. Put it in one, or freeze it.")


def check_loss(loss: Any) -> None:
    """Check what an objective's `forward` returned. No tensor value is read, so the GPU is not synchronised."""
    if not isinstance(loss, Loss) or not isinstance(loss.value, torch.Tensor) or loss.value.ndim:
        raise UsageError("An objective's `forward` must return Loss(value), where the value is a scalar tensor.")
    for name, value in loss.metrics.items():
        if name in RESERVED_METRICS:
            raise UsageError(f"The trainer logs {name!r} itself. Give your metric another name.")
        if getattr(value, "ndim", 0):
            raise UsageError(f"The metric {name!r} must be one number. Take its mean.")
