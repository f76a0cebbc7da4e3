"""Means of named values: over micro-batches, over steps and over processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from accelerate import Accelerator
from torch import Tensor


@dataclass
class Averages:
    sums: dict[str, Tensor] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            self.sums[name] = torch.as_tensor(value).detach().float() + self.sums.get(name, 0)
            self.counts[name] = self.counts.get(name, 0) + 1

    def means(self) -> dict[str, Tensor]:
        return {name: total / self.counts[name] for name, total in self.sums.items()}


def mean_over_processes(values: dict[str, Tensor], accelerator: Accelerator) -> dict[str, Tensor]:
    """Average each of `values` over all processes, with a single all-reduce."""
    if accelerator.num_processes == 1 or not values:
        return values
    device = accelerator.device
    joined = torch.cat([value.to(device, non_blocking=device.type == "cuda").flatten() for value in values.values()])
    parts = accelerator.reduce(joined, "mean").split([value.numel() for value in values.values()])
    return {name: part.view_as(value) for (name, value), part in zip(values.items(), parts, strict=True)}
