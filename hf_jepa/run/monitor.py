"""Scoring a run as it goes: its evaluators, its verdict, its best step and its report."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..backbones.whitening import WhiteningSample
from ..common.console import say
from ..common.errors import JepaError, NotFinite
from ..common.processes import on_main_process
from ..data.formats import UnreadableFiles
from ..evaluation.advice import recommendation
from ..evaluation.baselines import Variant, cost_of
from ..evaluation.evaluator import SELECTION, Measurement, PerQuery, Results, per_query_as_text, per_query_from_text
from ..evaluation.features.eval_subset import FeaturesNotFinite
from ..evaluation.health import COLLAPSED
from ..evaluation.metrics import metric_of
from ..evaluation.probes.evaluator import RunProbes
from ..evaluation.report.page import Cell, Gallery, write_report
from ..evaluation.report.tables import baseline_methods, recall_lines, score_rows
from ..evaluation.run_context import RunContext
from ..hub.files import RESULTS_FILE
from ..objectives.adapt.guard import ParentGuard
from ..pretrained.encoder import untrained_copy
from ..pretrained.export import Export
from ..training.contract import RESERVED_METRICS
from ..training.progress import Scores
from ..training.reporting import METRICS_FILE
from ..training.sharding import whole_model
from .baselines import check_scoring_time, find_run_baselines, score_baselines, unscored_seconds
from .folder import BEST_FOLDER
from .publish import Publisher, readout_of
from .record import RunRecord

TOKENS_AT_ONCE = 8192
DIVERGED = "Training diverged: the encoder's features are not finite. Try a lower --learning_rate."
BAD_START = (
    "The encoder's features are not finite before any training, so the cause is the input or the starting weights. "
    "Look for huge values in the images (make them NaN, or pass --data.intensity_window), and check data.image_std."
)
NOT_THE_EXPORT = "The curves, the confusion matrix and the pictures are of the run's own model, which was not kept."
CHOSEN_BY_THESE_SCORES = "This step was chosen by these very scores, so they are a little optimistic."


class Monitor:
    """Evaluates a run during training, without changing the trainer's state. Every process must make every call."""

    def __init__(self, publisher: Publisher, record: RunRecord | None, whitening: WhiteningSample) -> None:
        """`record` is that of a resumed run."""
        recipe, inputs, trainer = publisher.recipe, publisher.inputs, publisher.trainer
        self.recipe, self.trainer, self.publisher, self.whitening = recipe, trainer, publisher, whitening
        self.data, self.lineage, self.folder = inputs.data, inputs.lineage, Path(recipe.output_dir)
        batch_size = max(min(32, TOKENS_AT_ONCE // recipe.model.cells), recipe.per_device_train_batch_size)
        if recipe.model.frame_by_frame:
            batch_size = max(1, batch_size // recipe.model.num_frames)
        self.context = RunContext(
            self.data,
            whitening.reader,
            trainer.objective,
            trainer.accelerator,
            trainer.layout,
            batch_size,
            record.may_cross_validate if record else True,
            publisher.method.pooling,
            trainer.progress.scores.get(0),
            recipe.model.time_pooling,
        )
        self.first_per_query = dict(record.first_per_query) if record else {}
        self.per_query: PerQuery = {}
        self.evaluators = recipe.objective.evaluators(self.context, inputs.facts)
        self.probes = next((each for each in self.evaluators if isinstance(each, RunProbes)), None)
        self.baseline_scores = list(record.baselines) if record else []
        self.baselines = [] if record else find_run_baselines(recipe, self.probes)
        self.guard = next((each for each in self.evaluators if isinstance(each, ParentGuard)), None)
        self.cost: dict[str, float] = {}
        self._rehearsed: tuple[dict[str, Any], Measurement] | None = None

        self.context.warnings += (warning for evaluator in self.evaluators for warning in evaluator.warnings)
        inputs.add_unreadable(self.context.unreadable)
        if held_out := self.context.unreadable_held_out:
            count = f"{len(held_out):,} held-out {recipe.data.noun} cannot be read"
            say(f"Warning: {UnreadableFiles(0, held_out).error(count)}")
        if recipe.baselines and self.probes is None:
            self.context.warnings.append(
                "The data has no labels, so the baselines cannot be scored. Give a labelled --data.eval."
            )
        for warning in self.context.warnings:
            say(f"Warning: {warning}")
        if held_out:  # without the names, since a card shows it
            self.context.warnings.append(f"{count}.")

    def describe(self) -> str:
        """Describe what the run is scored on, or return "" if nothing."""
        return "; ".join(filter(None, (evaluator.describe() for evaluator in reversed(self.evaluators))))

    def score_baselines(self) -> float:
        """Score the other models, once for the run. A dry run only returns the seconds that this would take."""
        if not (self.baselines and self.probes):
            return 0.0
        arguments = (self.baselines, self.recipe, self.probes, self.trainer.accelerator.device)
        if self.recipe.dry_run:
            return unscored_seconds(*arguments)
        if self.recipe.baselines and self.recipe.max_minutes:
            check_scoring_time(on_main_process(lambda: unscored_seconds(*arguments)), self.recipe)
        self.baseline_scores = score_baselines(*arguments)
        return 0.0

    def models(self) -> dict[str, Any]:
        """The models to export, by subfolder. The main one has none, and so the key ""."""
        models = self.trainer.objective.exports()
        if self.trainer.accelerator.is_fsdp2:  # A sharded model runs only inside its objective.
            models = {name: whole_model(model) for name, model in models.items()}
        if self.recipe.model.whiten_features:  # A predictor would not fit the whitened encoder.
            return {"": self._as_exported(models[""])}
        return models

    def rehearse(self) -> None:
        """Measure step 0 ahead of training, so that the time which an evaluation takes is known."""
        self.trainer.objective.eval()
        self._rehearsed = (models := self.models()), self.measure(models[""])

    def measure(self, model: Any) -> Measurement:
        """Run the evaluators on `model`. Nothing is printed or written."""
        subject = self.context.subject(model)
        try:
            measured = Measurement.joined([evaluator.measure(subject) for evaluator in self.evaluators])
        except FeaturesNotFinite as error:
            raise JepaError(DIVERGED) if self.trainer.progress.step else NotFinite(BAD_START) from error
        self.cost = self.cost or (cost_of(subject, model) if self.baseline_scores else {})
        scores = measured.scores
        headlines = (name for evaluator in self.evaluators for name in evaluator.headlines if name in scores)
        if headline := next(headlines, None):  # Probes ignore a head, and a test split must not pick the best step.
            scores.pop(SELECTION, None)
            if self.trainer.progress.step and not self.data.eval_is_test:
                scores[SELECTION] = scores[headline]
        return measured

    def evaluate(self) -> Scores:
        """Measure the run, print its scores, keep its best step and redraw its report."""
        if self._rehearsed is None:
            self._rehearsed = (models := self.models()), self.measure(models[""])
        (models, measured), self._rehearsed = self._rehearsed, None
        scores, step = measured.scores, self.trainer.progress.step
        self.per_query = measured.per_query
        if step == 0:
            self.first_per_query.update(per_query_as_text(self.per_query))
        results = self._results(scores)
        reported = self._reported(results)
        shown = [name for evaluator in reversed(self.evaluators) for name in evaluator.shown if name in scores]
        say(f"Step {step}: " + ", ".join(f"{name} {scores[name]:.3g}" for name in shown))
        for warning in reported["warnings"]:
            if warning not in self.context.warnings:  # Those were printed at the start.
                say(f"Warning: {warning}")
        parent = self.guard.better_parent(results, self.baseline_scores) if self.guard else None
        if parent is None:
            on_main_process(lambda: self._keep_if_best(models, reported))
        elif step == self.recipe.max_steps:
            reported = self._reported(results, parent)
        on_main_process(lambda: self._write_report(scores, reported, measured.draw()))
        return scores

    def outcome(self) -> tuple[Export, dict[str, Any]]:
        """What a finished run saves, with the contents of `results.json`."""
        progress = self.trainer.progress
        export, results = self._export(self.models()), self._results(progress.scores[progress.step])
        if self.guard is None:
            return export, self._reported(results)
        parent = self.guard.better_parent(results, self.baseline_scores)
        return self.guard.export(export, results, parent), self._reported(results, parent)

    def _export(self, models: dict[str, Any]) -> Export:
        models = models | {"": self.publisher.method.for_export(models[""])}
        readout = readout_of(self.recipe, models[""], self.context.pooling)
        return Export(models, readout, self.recipe.data, self.publisher.method.config_values)

    def _results(self, latest: Scores) -> Results:
        """The model's `latest` scores beside all baselines. If a parent is trained further, step 0 is `start`."""
        progress = self.trainer.progress
        first = Measurement(progress.scores.get(0, latest), per_query=per_query_from_text(self.first_per_query))
        measured = {"encoder": Measurement(latest, per_query=self.per_query, facts=self.cost)}
        if self.lineage and self.recipe.objective.trains_encoder and self.describe():  # Health needs no baseline.
            measured |= {"start": first, "untrained": self._untrained}
        else:
            measured["untrained"] = first
        if pixels := [evaluator.pixels for evaluator in self.evaluators if evaluator.pixels]:
            measured["pixels"] = Measurement.joined(pixels)
        for baseline in self.baseline_scores:
            measured |= baseline.measured()
        return Results(self.evaluators, measured, progress.step)

    def _reported(self, results: Results, parent: Variant | None = None) -> dict[str, Any]:
        """Judge the results, and lay them out. `parent` is the variant that the guard exports in the model's place."""
        guard, progress = self.guard, self.trainer.progress
        results = guard.with_parent(results, parent) if guard and parent else replace(results, warnings=[])
        for evaluator in self.evaluators:
            evaluator.judge(results)
        results.warnings += self.context.warnings
        if guard and progress.step == self.recipe.max_steps:
            results.verdict = guard.final_verdict(results, parent)

        reported = {"steps": progress.step, **results.to_json()}
        if SELECTION in results.latest and not parent:
            reported[SELECTION] = results.latest[SELECTION]
        if results.health and not parent:
            reported["health"] = results.health
        reported["skipped_steps"] = progress.skipped_steps
        reported["unreadable_images"] = len(self.trainer.data.unreadable.reasons)
        if self.baseline_scores:
            is_the_parent = bool(parent or (guard and guard.is_on and not progress.step))
            reported["recommendation"] = recommendation(reported, is_the_parent)
            reported["verdict"] += f" {reported['recommendation']['text']}"
        return reported

    @cached_property
    def _untrained(self) -> Measurement:
        measured = self.measure(self._as_exported(untrained_copy(self.models()[""])))
        return Measurement(measured.scores, per_query=measured.per_query)  # without the model, which `draw` holds

    def _as_exported(self, encoder: Any) -> Any:
        """Whiten the features if the run does. Baselines get this too, so its gain is not mistaken for learning."""
        return self.whitening.with_white_features(encoder) if self.recipe.model.whiten_features else encoder

    def _keep_if_best(self, models: dict[str, Any], results: dict[str, Any]) -> None:
        if _is_best(results, best := self.folder / BEST_FOLDER):
            if not self.data.eval_is_test:
                results = results | {"warnings": [*results["warnings"], CHOSEN_BY_THESE_SCORES]}
            self.publisher.write(best, self._export(models), results)

    def _write_report(self, scores: Scores, results: dict[str, Any], galleries: Sequence[Gallery]) -> None:
        lines = [json.loads(line) for line in (self.folder / METRICS_FILE).read_bytes().splitlines()]
        # An objective's own "accuracy" is not the held-out one that the chart of that name shows.
        shown = RESERVED_METRICS | self.trainer.progress.score_names()
        lines = [{key: line[key] for key in line.keys() & shown} for line in lines]
        name, scoring = self.recipe.run_name or self.folder.resolve().name, self.describe()
        notes = [
            f"{self.trainer.objective.describe()}.",
            f"Scores: {scoring}." if scoring else "",
            *recall_lines(results),
        ]
        if results.get("is_the_parent"):
            notes.append(NOT_THE_EXPORT)
        text = {
            "title": f"{name}: step {results['steps']:,} of {self.recipe.max_steps:,}",
            "verdict": results["verdict"],
            "metric": metric_of(results).title,
            "warnings": results["warnings"],
            "notes": list(filter(None, notes)),
        }
        if "recommendation" in results:
            table = [[Cell(text.replace("`", "")) for text in row] for row in score_rows(results)]
            explanation = f"In brackets are 95% intervals. {baseline_methods(results)}".replace("`", "")
            galleries = [Gallery("Beside other models", explanation, table=table), *galleries]
        write_report(
            self.folder, [*lines, {"step": results["steps"], **scores}], self.recipe.max_steps, galleries, text
        )


def _is_best(results: dict[str, Any], folder: Path) -> bool:
    """Whether `results` beat those of the model saved in `folder`. If none is there, any uncollapsed score wins."""
    if SELECTION not in results or any(text.startswith(COLLAPSED) for text in results["warnings"]):
        return False
    try:
        return results[SELECTION] > json.loads((folder / RESULTS_FILE).read_bytes())[SELECTION]
    except (OSError, ValueError, KeyError):
        return True
