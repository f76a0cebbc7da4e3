"""The optimiser over an objective's parameter groups."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ..objective import ParameterGroup
from ..settings import TrainingSettings
from ..sharding import whole
from .lamb import Lamb
from .muon import Muon
from .schedules import Rates

FUSED_DEVICES = ("cpu", "cuda")
OPTIMIZERS: dict[str, type[torch.optim.Adam]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "lamb": Lamb,
    "muon": Muon,
}


def build_optimizer(groups: list[ParameterGroup], settings: TrainingSettings, device: torch.device) -> torch.optim.Adam:
    """Build the optimiser. Each group is split in two, because biases and norms get no weight decay."""
    halves = [
        {"params": parameters, "group": index, "decays": decays}
        for index, group in enumerate(groups)
        for decays in (True, False)
        if (parameters := [parameter for parameter in group.parameters if (parameter.ndim > 1) == decays])
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    optimizer = OPTIMIZERS[settings.optim]
    return optimizer(halves, betas=betas, eps=settings.adam_epsilon, fused=device.type in FUSED_DEVICES)


def set_rates(optimizer: torch.optim.Optimizer, factors: list[float], rates: Rates) -> None:
    """Set the learning rate and weight decay. `factors` scale the learning rate of each of the objective's groups."""
    for half in optimizer.param_groups:
        half["lr"] = rates.learning_rate * factors[half["group"]]
        half["weight_decay"] = rates.weight_decay if half["decays"] else 0.0


def step_if(applied: Tensor, optimizer: torch.optim.Optimizer) -> None:
    if optimizer.defaults.get("fused"):
        optimizer.found_inf = (~applied).float()  # type: ignore[attr-defined]  # as torch's GradScaler skips a step
        optimizer.step()
    elif applied:
        optimizer.step()


def gradient_norms(parameters: Iterable[tuple[str, nn.Parameter]]) -> tuple[list[str], Tensor]:
    """The names of the parameters that have a gradient, and the norm of each gradient."""
    gradients = {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}
    if not gradients:
        return [], torch.zeros(0)
    return list(gradients), whole(torch.stack(torch._foreach_norm(list(gradients.values()))))
