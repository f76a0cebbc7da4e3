"""Keeping an eye on a run: its scores, warnings, best model and report."""

import json
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .calibration import Calibration
from .data.opening import RunData
from .data.transforms import Normalize
from .evaluation import knn, linear
from .evaluation.encoders import untrained_twin
from .evaluation.health import health_warnings
from .evaluation.monitor import PROBES, Encode, Measurement, Monitor
from .evaluation.report import write_report
from .evaluation.results import scores_with_intervals
from .evaluation.verdict import regression_warnings, verdict
from .galleries import Views, draw_galleries
from .hub.files import RESULTS_FILE
from .hub.lineage import Lineage
from .models.whitening import unwhitened
from .publishing import write_export
from .recipe import Recipe
from .run_folder import BEST_FOLDER
from .training.processes import on_main_process
from .training.progress import Scores
from .training.reporting import METRICS_FILE, say
from .training.sharding import whole
from .training.trainer import Trainer

TOKENS_AT_ONCE = 8192


class Watch:
    """Every process must make every call."""

    def __init__(
        self, recipe: Recipe, data: RunData, trainer: Trainer, lineage: Lineage | None, calibration: Calibration
    ) -> None:
        self.recipe, self.data, self.trainer, self.lineage = recipe, data, trainer, lineage
        self.calibration = calibration
        self.folder = Path(recipe.output_dir)
        self.monitor = Monitor(data.train, data.eval, trainer.data.reader, data.eval_is_test)
        self.views = Views(trainer.data.reader)
        self.normalize = Normalize(recipe.data.image_mean, recipe.data.image_std).to(trainer.accelerator.device)

    def measure(self, encoder: Any = None) -> Measurement:
        encoder = encoder or self.models()[""]
        batch_size = max(min(32, TOKENS_AT_ONCE // self.recipe.model.cells), self.recipe.per_device_train_batch_size)
        return self.monitor.measure(
            self._encode_with(encoder), batch_size, self.trainer.objective.targets_of, partial(unwhitened, encoder)
        )

    def evaluate(self) -> Scores:
        models = self.models()
        measured = self.measure(models[""])
        results = self.results(measured.scores)
        shown = [name for name in (*PROBES, "feature_std", "effective_rank") if name in measured.scores]
        say(f"Step {results['steps']}: " + ", ".join(f"{name} {measured.scores[name]:.3g}" for name in shown))
        for warning in results["warnings"]:
            say(f"Warning: {warning}")
        on_main_process(lambda: self._keep_if_best(models, results))
        on_main_process(lambda: self._write_report(models[""], measured, results))
        return measured.scores

    def results(self, latest: Scores | None = None) -> dict[str, Any]:
        progress, monitor = self.trainer.progress, self.monitor
        latest = latest or progress.scores[progress.step]
        first = progress.scores.get(0, latest)
        results: dict[str, Any] = {"steps": progress.step}
        if monitor.has_labels:
            scores = {
                "encoder": {probe: latest[probe] for probe in PROBES},
                **self._starting_scores(first),
                "pixels": monitor.pixel_scores,
            }
            protocols = {"knn": knn.PROTOCOL, "linear": f"{linear.PROTOCOL}, with C = {linear.DEFAULT_STRENGTH:g}"}
            results |= scores_with_intervals(scores, monitor.queries)
            results["protocols"] = {probe: f"{monitor.describe()}; mean token; {protocols[probe]}" for probe in PROBES}
            results |= {
                "train_images": len(monitor.items) - monitor.queries,
                "test_images": monitor.queries,
                "repeated_test_images": monitor.repeated_queries,
                "image_size": self.recipe.model.image_size,
            }
            results["selection_score"] = latest["selection_score"]
        warnings = health_warnings(latest, len(monitor.items), first["feature_std"]) if progress.step else []
        return results | {
            "verdict": verdict(first, latest, monitor.queries, not warnings, len(monitor.items)),
            "warnings": warnings + regression_warnings(first, latest, monitor.queries),
            "health": {name: value for name, value in latest.items() if not name.startswith((*PROBES, "selection"))},
            "skipped_steps": progress.skipped_steps,
            "unreadable_images": len(self.trainer.data.unreadable.reasons),
        }

    def _starting_scores(self, first: Scores) -> dict[str, Scores]:
        """After a warm start, step 0 is the parent and not the untrained encoder."""
        at_step_0 = {probe: first[probe] for probe in PROBES}
        if self.lineage is None:
            return {"untrained": at_step_0}
        return {"start": at_step_0, "untrained": {probe: self.untrained_scores[probe] for probe in PROBES}}

    @cached_property
    def untrained_scores(self) -> Scores:
        return self.measure(self._as_exported(untrained_twin(self.models()[""]))).scores

    def models(self) -> dict[str, nn.Module]:
        """The exports. A predictor would not fit a whitened encoder."""
        models = self._whole_models()
        return {"": self._as_exported(models[""])} if self.recipe.model.whiten_features else models

    def _as_exported(self, encoder: nn.Module) -> nn.Module:
        """Also at step 0, so that no gain from whitening passes for learning."""
        return self.calibration.with_white_features(encoder) if self.recipe.model.whiten_features else encoder

    def _whole_models(self) -> dict[str, nn.Module]:
        """Under FSDP2 a model runs only inside its objective, so these are gathered copies."""
        models: dict[str, Any] = self.trainer.objective.exports()
        if not self.trainer.accelerator.is_fsdp2:
            return models
        with torch.device("meta"):
            copies = {name: type(model)(model.config).eval() for name, model in models.items()}
        for name, model in models.items():
            copies[name].load_state_dict({key: whole(value) for key, value in model.state_dict().items()}, assign=True)
        return copies

    def _encode_with(self, encoder: nn.Module) -> Encode:
        accelerator = self.trainer.accelerator

        @torch.no_grad()
        def encode(images: Tensor) -> Tensor:
            with accelerator.autocast():
                return encoder(self.normalize(images.to(accelerator.device))).last_hidden_state

        return encode

    def _keep_if_best(self, models: dict[str, nn.Module], results: dict[str, Any]) -> None:
        """Compared with what is on the disk, which a resumed run may or may not have."""
        if "selection_score" not in results:
            return
        with suppress(OSError, ValueError, KeyError):
            if (
                json.loads((self.folder / BEST_FOLDER / RESULTS_FILE).read_bytes())["selection_score"]
                >= results["selection_score"]
            ):
                return
        if not self.monitor.queries_are_test:
            caveat = "This step was chosen by these very scores, so they are a little optimistic."
            results = results | {"warnings": [*results["warnings"], caveat]}
        write_export(
            self.folder / BEST_FOLDER,
            models,
            self.recipe,
            self.data,
            results,
            self.trainer.progress.run_id,
            self.lineage,
        )

    def _write_report(self, encoder: nn.Module, measured: Measurement, results: dict[str, Any]) -> None:
        lines = [json.loads(line) for line in (self.folder / METRICS_FILE).read_bytes().splitlines()]
        name = self.recipe.run_name or self.folder.resolve().name
        text = {
            "title": f"{name}: step {results['steps']:,} of {self.recipe.max_steps:,}",
            "verdict": results["verdict"],
            "warnings": results["warnings"],
            "notes": [
                f"{self.trainer.objective.describe()}.",
                *[f"Scored on {self.monitor.describe()}."] * self.monitor.has_labels,
            ],
        }
        galleries = draw_galleries(
            self.monitor.items,
            measured.features,
            self.views,
            self._encode_with(encoder),
            self.trainer.objective,
            self.recipe.model.grid_size,
        )
        write_report(
            self.folder, [*lines, {"step": results["steps"], **measured.scores}], self.recipe.max_steps, galleries, text
        )
