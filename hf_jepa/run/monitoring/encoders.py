"""Watching a run that trains an encoder: its probes, its health and its best step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ...backbones.encoder import untrained_twin
from ...backbones.whitening import Calibration
from ...data.opening import RunData
from ...data.transforms import Normalize
from ...evaluation.health import health_warnings
from ...evaluation.intervals import wilson_interval
from ...evaluation.monitor import PROBES, Encode, Measurement, Monitor
from ...evaluation.probes import knn, linear
from ...evaluation.probes.verdict import NOT_HELD_OUT, classifier_warnings, regression_warnings, verdict
from ...evaluation.report.galleries import Views, draw_galleries
from ...evaluation.report.page import Gallery
from ...evaluation.report.tables import scores_with_intervals
from ...evaluation.text.monitor import TextMonitor
from ...evaluation.text.results import ALL_KEYS, HEADLINES, text_verdict, with_text_scores
from ...evaluation.text.texts import embed_texts
from ...hub.lineage import Lineage
from ...models.whitening import unwhitened
from ...objectives.contrastive.settings import ContrastiveSettings
from ...objectives.shared.encoder_metrics import inner_loss_metrics
from ...recipe.schema import Recipe
from ...training.processes import on_main_process
from ...training.progress import Scores
from ...training.trainer import Trainer
from ..folder import BEST_FOLDER
from ..publish import write_export
from .best import is_best, with_caveat
from .watch import Watch

TOKENS_AT_ONCE = 8192
OWN_SCORES = ("accuracy", "top5_accuracy", "validation_loss")  # of an objective that has them
SHOWN = (*OWN_SCORES, *HEADLINES, *PROBES, "feature_std", "effective_rank")


@dataclass(frozen=True)
class _Queries:
    labels: list[str | None]
    outputs: Callable[[Callable[[Tensor], Tensor]], Tensor]


class EncoderWatch(Watch):
    def __init__(
        self, recipe: Recipe, data: RunData, trainer: Trainer, lineage: Lineage | None, calibration: Calibration
    ) -> None:
        super().__init__(recipe, trainer)
        self.data, self.lineage, self.calibration = data, lineage, calibration
        self.monitor = Monitor(data.train, data.eval, trainer.data.reader, data.eval_is_test)
        self.unreadable_held_out = dict(self.monitor.unreadable_held_out)
        self.unreadable, self.repeated_queries = self.monitor.unreadable, self.monitor.repeated_queries
        self.text: TextMonitor | None = None
        if isinstance(recipe.objective, ContrastiveSettings):
            self.text = TextMonitor(data.train, data.eval, trainer.data.reader, recipe.objective.prompts)
            self.unreadable_held_out |= self.text.unreadable if data.eval else {}
        self.views = Views(trainer.data.reader)
        self.normalize = Normalize(recipe.data.image_mean, recipe.data.image_std).to(trainer.accelerator.device)

    def describe(self) -> str:
        tasks = self.text.tasks.protocols() if self.text else {}
        parts = [f"{name.replace('_', '-')} on {protocol}" for name, protocol in tasks.items()]
        if self.monitor.has_labels:
            own = "accuracy, " * self.recipe.objective.is_classifier
            parts.append(f"{own}kNN and a linear probe, on {self.monitor.describe()}")
        return "; ".join(parts)

    def measure(self, model: Any = None) -> Measurement:
        """Of the main export: an encoder, or a model around one."""
        model, objective, monitor = model or self.models()[""], self.trainer.objective, self.monitor
        encoder = model.base_model
        batch_size = max(min(32, TOKENS_AT_ONCE // self.recipe.model.cells), self.recipe.per_device_train_batch_size)
        measured = monitor.measure(
            self._encode_with(encoder), batch_size, objective.targets_of, partial(unwhitened, encoder)
        )
        held_out = _Queries(
            [item.label for item in monitor.items[-monitor.queries :]],
            lambda function: monitor.of_queries(self._on_views(function), batch_size),
        )
        scores = measured.scores | objective.scores(model, held_out) | _inner_losses(encoder, held_out)
        if self.text:
            embed = partial(embed_texts, model, objective.tokenizer)
            scores |= self.text.measure(self._on_views(model.embed_pixels), embed, batch_size)
        # The probes say nothing of a head, and a test split must choose nothing.
        if own := next((name for name in ("accuracy", *HEADLINES) if name in scores), None):
            scores.pop("selection_score", None)
            if self.trainer.progress.step and not self.data.eval_is_test:
                scores["selection_score"] = scores[own]
        return replace(measured, scores=scores)

    def evaluate(self) -> Scores:
        models = self.models()
        measured = self.measure(models[""])
        results = self.results(measured.scores)
        self._announce(measured.scores, SHOWN, results)
        on_main_process(lambda: self._keep_if_best(models, results))
        on_main_process(lambda: self._write_report(measured.scores, results, self._galleries(models[""], measured)))
        return measured.scores

    def results(self, latest: Scores | None = None) -> dict[str, Any]:
        progress, monitor = self.trainer.progress, self.monitor
        latest = latest or progress.scores[progress.step]
        first = progress.scores.get(0, latest)
        results: dict[str, Any] = {"steps": progress.step}
        if monitor.has_labels:
            scores = {
                "encoder": {probe: latest[probe] for probe in PROBES},
                **{name: {probe: own[probe] for probe in PROBES} for name, own in self._baselines(first).items()},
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
        if "selection_score" in latest:
            results["selection_score"] = latest["selection_score"]
        warnings = health_warnings(latest, len(monitor.items), first["feature_std"]) if progress.step else []
        if "accuracy" in latest:
            results |= {name: latest[name] for name in OWN_SCORES if name in latest}
            results["intervals"]["accuracy"] = wilson_interval(latest["accuracy"], monitor.queries)
            warnings += classifier_warnings(latest, monitor.has_held_out)
        elif self.recipe.objective.needs_labels and not monitor.has_held_out:
            warnings.append(NOT_HELD_OUT)
        if self.text:
            results = with_text_scores(results, {"encoder": latest, **self._baselines(first)}, self.text.tasks)
            results["negatives"] = self.trainer.layout.micro_batch * self.trainer.layout.processes - 1
            words = text_verdict(first, latest, self.text.tasks, not warnings)
            warnings += [] if self.text.has_held_out else [NOT_HELD_OUT]
        else:
            words = verdict(first, latest, monitor.queries, not warnings, len(monitor.items))
        return results | {
            "verdict": words,
            "warnings": warnings + regression_warnings(first, latest, monitor.queries),
            "health": {
                name: value
                for name, value in latest.items()
                if not name.startswith((*PROBES, *OWN_SCORES, *ALL_KEYS, "selection"))
            },
            **self._counts(),
        }

    def _baselines(self, first: Scores) -> dict[str, Scores]:
        """After a warm start, step 0 is the parent and not the untrained encoder."""
        return {"untrained": first} if self.lineage is None else {"start": first, "untrained": self.untrained_scores}

    @cached_property
    def untrained_scores(self) -> Scores:
        return self.measure(self._as_exported(untrained_twin(self.models()[""]))).scores

    def models(self) -> dict[str, Any]:
        """A predictor would not fit a whitened encoder."""
        models = self._whole_models()
        return {"": self._as_exported(models[""])} if self.recipe.model.whiten_features else models

    def _as_exported(self, encoder: Any) -> Any:
        """Also at step 0, so that no gain from whitening passes for learning."""
        return self.calibration.with_white_features(encoder) if self.recipe.model.whiten_features else encoder

    def _encode_with(self, encoder: nn.Module) -> Encode:
        return self._on_views(lambda pixel_values: encoder(pixel_values).last_hidden_state)

    def _on_views(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        accelerator = self.trainer.accelerator

        @torch.no_grad()
        def applied(views: Tensor) -> Tensor:
            with accelerator.autocast():
                return function(self.normalize(views.to(accelerator.device))).float()

        return applied

    def _keep_if_best(self, models: dict[str, nn.Module], results: dict[str, Any]) -> None:
        if is_best(results, best := self.folder / BEST_FOLDER):
            results = results if self.data.eval_is_test else with_caveat(results)
            write_export(best, models, self.recipe, self.data, results, self.trainer.progress.run_id, self.lineage)

    def _galleries(self, model: Any, measured: Measurement) -> list[Gallery]:
        encode, grid_size = self._encode_with(model.base_model), self.recipe.model.grid_size
        return draw_galleries(
            self.monitor.items, measured.features, self.views, encode, self.trainer.objective, grid_size
        )


def _inner_losses(encoder: Any, held_out: _Queries) -> dict[str, float]:
    layers = [number for number, mixer in enumerate(encoder.config.layer_mixers) if mixer == "mttt"]
    if not layers:
        return {}
    losses = held_out.outputs(
        lambda pixel_values: torch.stack([*encoder(pixel_values, output_inner_losses=True).inner_losses.values()], 1)
    )
    metrics = inner_loss_metrics(dict(zip(layers, losses.unbind(1), strict=True)))
    return {f"validation_{name}": float(loss) for name, loss in metrics.items()}
