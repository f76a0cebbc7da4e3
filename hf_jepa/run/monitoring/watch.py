"""What is done to watch any run, whatever it trains."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...common.console import say
from ...evaluation.report.page import Gallery, write_report
from ...recipe.schema import Recipe
from ...training.contract import RESERVED_METRICS
from ...training.progress import Scores
from ...training.reporting import METRICS_FILE
from ...training.sharding import whole
from ...training.trainer import Trainer


class Watch(ABC):
    """Every process must make every call."""

    def __init__(self, recipe: Recipe, trainer: Trainer) -> None:
        self.recipe, self.trainer, self.folder = recipe, trainer, Path(recipe.output_dir)
        # What it has found while reading its own samples
        self.unreadable: dict[str, str] = {}
        self.unreadable_held_out: dict[str, str] = {}
        self.repeated_queries = 0

    @abstractmethod
    def describe(self) -> str:
        """For the plan: what the run is scored on, if anything."""

    @abstractmethod
    def measure(self) -> object:
        """The work of an evaluation, with nothing said or written."""

    @abstractmethod
    def evaluate(self) -> Scores: ...

    @abstractmethod
    def results(self, latest: Scores | None = None) -> dict[str, Any]:
        """What `results.json` holds."""

    def models(self) -> dict[str, Any]:
        """The exports."""
        return self._whole_models()

    def _counts(self) -> dict[str, int]:
        progress, unreadable = self.trainer.progress, self.trainer.data.unreadable
        return {"skipped_steps": progress.skipped_steps, "unreadable_images": len(unreadable.reasons)}

    def _announce(self, scores: Scores, shown: Sequence[str], results: dict[str, Any]) -> None:
        say(f"Step {results['steps']}: " + ", ".join(f"{name} {scores[name]:.3g}" for name in shown if name in scores))
        for warning in results["warnings"]:
            say(f"Warning: {warning}")

    def _write_report(self, scores: Scores, results: dict[str, Any], galleries: Sequence[Gallery]) -> None:
        lines = [json.loads(line) for line in (self.folder / METRICS_FILE).read_bytes().splitlines()]
        # An objective's own "accuracy" is not the held-out one that the chart of that name shows.
        shown = RESERVED_METRICS | self.trainer.progress.score_names()
        lines = [{key: line[key] for key in line.keys() & shown} for line in lines]
        name, scoring = self.recipe.run_name or self.folder.resolve().name, self.describe()
        text = {
            "title": f"{name}: step {results['steps']:,} of {self.recipe.max_steps:,}",
            "verdict": results["verdict"],
            "warnings": results["warnings"],
            "notes": [f"{self.trainer.objective.describe()}.", *[f"Scores: {scoring}."] * bool(scoring)],
        }
        write_report(
            self.folder, [*lines, {"step": results["steps"], **scores}], self.recipe.max_steps, galleries, text
        )

    def _whole_models(self) -> dict[str, nn.Module]:
        """Under FSDP2 a model runs only inside its objective, so these are gathered copies."""
        models: dict[str, Any] = self.trainer.objective.exports()
        if not self.trainer.accelerator.is_fsdp2:
            return models
        with torch.device("meta"):
            copies = {name: type(model)(model.config).eval() for name, model in models.items()}
        for name, model in models.items():
            copies[name].load_state_dict({key: whole(value) for key, value in model.state_dict().items()}, assign=True)
            for key, buffer in model.named_buffers():  # with those that are not saved, such as a text model's positions
                owner, _, attribute = key.rpartition(".")
                setattr(copies[name].get_submodule(owner), attribute, buffer)
        return copies
