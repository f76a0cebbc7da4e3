"""LAMB (https://arxiv.org/abs/1904.00962): AdamW's update, scaled for each tensor to the size of its weights."""

from typing import Any

import torch
from torch import Tensor

from ..sharding import local_shard, whole

SMALLEST_SIZE = 0.01  # as a root mean square. The paper has none, and a tensor that starts at zero then hardly grows.


class Lamb(torch.optim.AdamW):
    """LAMB with AdamW's arguments and state. Like fused AdamW, it skips a step on the device if `found_inf` is set."""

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
