"""The optimiser over an objective's parameter groups."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..objective import ParameterGroup
from ..settings import TrainingSettings
from ..sharding import local_shard, whole
from .muon import Muon
from .schedules import Rates

FUSED_DEVICES = ("cpu", "cuda")
SMALLEST_SIZE = 0.01  # as a root mean square. The paper has none, and a tensor that starts at zero then hardly grows.


class Lamb(torch.optim.AdamW):
    """LAMB (https://arxiv.org/abs/1904.00962): AdamW's update, scaled for each tensor to the size of its weights.

    It has AdamW's arguments and state. Like fused AdamW, it skips a step on the device if `found_inf` is set.
    """

    found_inf: Tensor | None = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._step_one(parameter, group)

    def _step_one(self, parameter: Any, group: dict[str, Any]) -> None:
        applied = local_shard(parameter).new_ones(()) if self.found_inf is None else 1 - self.found_inf
        if not (state := self.state[parameter]):
            state |= {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state["step"] = torch.zeros_like(applied)
        steps = state["step"].add_(applied).clamp(min=1)
        gradient = parameter.grad.nan_to_num_(0, 0, 0).mul_(applied)

        def unbiased_average(key: str, value: Tensor, beta: float) -> Tensor:
            return state[key].mul_(1 - applied * (1 - beta)).add_(value, alpha=1 - beta) / (1 - beta**steps)

        mean = unbiased_average("exp_avg", gradient, group["betas"][0])
        deviation = unbiased_average("exp_avg_sq", gradient.square(), group["betas"][1]).sqrt_()
        update = mean.div_(deviation.add_(group["eps"])).add_(parameter, alpha=group["weight_decay"])
        size = whole(parameter.norm()).clamp(min=SMALLEST_SIZE * parameter.numel() ** 0.5)
        trust = size / whole(update.norm()).clamp(min=1e-12)
        parameter.sub_(update.mul_(applied * group["lr"] * trust))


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
    kind = OPTIMIZERS[settings.optim]
    optimizer = kind(halves, betas=betas, eps=settings.adam_epsilon, fused=device.type in FUSED_DEVICES)
    if isinstance(optimizer, Muon):
        optimizer.in_bf16 = settings.bf16
    return optimizer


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
