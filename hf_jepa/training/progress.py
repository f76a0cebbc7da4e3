"""A run's counters and scores so far. Checkpoints save all of them."""

import uuid
from dataclasses import dataclass, field
from typing import Any

import torch

from .averages import Averages

Scores = dict[str, float]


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
