"""A run's counters and scores so far. Checkpoints save all of them."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

Scores = dict[str, float]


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


@dataclass
class Progress:
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    step: int = 0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    evaluation_due: bool = True  # whether this step is still to be evaluated; its checkpoint is saved first
    unlogged: Averages = field(default_factory=Averages)  # since the last line of the log
    scores: dict[int, Scores] = field(default_factory=dict)  # by step

    def score_names(self) -> set[str]:
        return {name for scores in self.scores.values() for name in scores}

    def to_json(self) -> dict[str, Any]:
        unlogged = {name: [float(total), self.unlogged.counts[name]] for name, total in self.unlogged.sums.items()}
        return {**vars(self), "unlogged": unlogged, "scores": list(self.scores.items())}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Progress":
        unlogged = Averages(
            {name: torch.tensor(total) for name, (total, _) in saved["unlogged"].items()},
            {name: count for name, (_, count) in saved["unlogged"].items()},
        )
        return cls(**{**saved, "unlogged": unlogged, "scores": dict(saved["scores"])})


def as_numbers(scores: dict[str, Any]) -> Scores:
    """Convert scores to Python numbers, because JSON cannot hold tensors or NumPy scalars."""
    return {name: score if type(score) is int else float(score) for name, score in scores.items()}


def mean_over_processes(values: dict[str, Tensor], accelerator: Accelerator) -> dict[str, Tensor]:
    """Average each of `values` over all processes, with a single all-reduce."""
    if accelerator.num_processes == 1 or not values:
        return values
    device = accelerator.device
    joined = torch.cat([value.to(device, non_blocking=device.type == "cuda").flatten() for value in values.values()])
    parts = accelerator.reduce(joined, "mean").split([value.numel() for value in values.values()])
    return {name: part.view_as(value) for (name, value), part in zip(values.items(), parts, strict=True)}
