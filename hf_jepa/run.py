"""The one place that wires data, objective and trainer together."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import PreTrainedModel

from . import plan, summary
from .data.opening import open_data
from .data.survey import survey
from .data.transforms import Normalize
from .errors import UsageError
from .evaluation.monitor import KnnMonitor
from .evaluation.pixels import pixel_features
from .hub.card import ModelCard
from .hub.export import export_model, export_processor
from .hub.files import CARD_FILE, RESULTS_FILE
from .hub.push import claim_repository, push
from .machine import Machine, keep_freed_memory, peak_memory
from .recipe import Recipe
from .recipe_file import recipe_text
from .run_folder import RECIPE_FILE, check_free, unused_folder
from .training.processes import on_main_process
from .training.trainer import Scores, Trainer

# Of `max_minutes`: the share spent on timing steps, and the share held back for a machine that slows down.
REHEARSAL_SHARE = 0.04
SAFETY_SHARE = 0.05
REHEARSAL_SECONDS = (1.0, 60.0)
EXPORT_SECONDS = 2.0


def train(recipe: Recipe | None = None, *, started: float | None = None) -> dict[str, Any]:
    """Run a recipe and return what `results.json` holds, with `output_dir`.

    `started` is the `time.monotonic()` from which `max_minutes` counts; by default, now.
    """
    started = time.monotonic() if started is None else started
    return _Run((recipe or Recipe()).model_copy(deep=True), started).execute()


class _Run:
    def __init__(self, recipe: Recipe, started: float) -> None:
        """Everything that can refuse the recipe, with nothing written yet."""
        self.recipe = recipe
        self.started = started
        self.state = PartialState()
        self.machine = Machine.detect(self.state.device, self.state.num_processes)
        self.id = on_main_process(lambda: uuid.uuid4().hex)
        recipe.fill(output_dir=on_main_process(lambda: unused_folder(recipe.objective.name)))
        self.folder = Path(recipe.output_dir).expanduser()
        recipe.output_dir = str(self.folder)
        on_main_process(lambda: check_free(self.folder))

        with self.state.local_main_process_first():
            self.data = open_data(recipe.data)
        self.survey = survey(self.data.train)
        plan.resolve(recipe, self.survey, self.machine)
        torch.set_num_threads(recipe.num_threads)
        keep_freed_memory()

        torch.manual_seed(recipe.seed)
        objective = recipe.objective.build(recipe.model, recipe.data)
        if recipe.gradient_checkpointing:
            for model in objective.children():
                if isinstance(model, PreTrainedModel):
                    model.activation_checkpointing_enable()
        scored = KnnMonitor.can_score(self.data.train)
        self.trainer = Trainer(objective, self.data.train, recipe, self._evaluate if scored else None)
        if recipe.push_to_hub and not recipe.dry_run:
            on_main_process(self._claim_repository)
        self.monitor = (
            KnnMonitor(self.data.train, self.data.eval, recipe.data, recipe.model.image_size) if scored else None
        )
        self.pixel_score = self.monitor.score(pixel_features, 256) if self.monitor else None

    def execute(self) -> dict[str, Any]:
        recipe = self.recipe
        timed = recipe.max_minutes is not None or recipe.dry_run
        step_seconds, evaluation_seconds = self._rehearse() if timed else (0.0, 0.0)
        plan.resolve_length(recipe, self.survey, self.machine, self._affordable_steps(step_seconds, evaluation_seconds))
        scoring = self.monitor.describe() if self.monitor else None
        self._say(summary.plan_text(recipe, self.data, self.machine, self.trainer, scoring))
        if recipe.dry_run:
            evaluations = 1 + (recipe.max_steps / recipe.eval_steps if recipe.eval_steps else 1)
            seconds = recipe.max_steps * step_seconds + evaluations * evaluation_seconds
            self._say(summary.dry_run_text(step_seconds, seconds, peak_memory(self.state.device)))
            return {"expected_seconds": seconds, "peak_memory_gb": peak_memory(self.state.device) / 1e9}

        on_main_process(self._save_recipe)
        self.trainer.train()
        results = self._results()
        on_main_process(lambda: self._export(results))
        self._say(summary.closing_text(results, recipe.output_dir))
        if recipe.push_to_hub:
            self._say(f"Pushed to {on_main_process(self._push)}")
        return {**results, "output_dir": recipe.output_dir}

    def _say(self, text: str) -> None:
        self.state.print(text, flush=True)

    def _evaluate(self) -> Scores:
        assert self.monitor is not None and self.pixel_score is not None
        encoder, device = self.trainer.objective.exports()[""], self.state.device
        normalize = Normalize(self.recipe.data.image_mean, self.recipe.data.image_std).to(device)
        with self.trainer.accelerator.autocast():
            score = self.monitor.score(
                lambda images: encoder(normalize(images.to(device))).pooler_output,
                max(32, self.recipe.per_device_train_batch_size),
            )
        return {"knn": score, "knn_pixels": self.pixel_score}

    def _rehearse(self) -> tuple[float, float]:
        """The seconds that a step and an evaluation take."""
        seconds = REHEARSAL_SHARE * 60 * (self.recipe.max_minutes or 0)
        step_seconds = self.trainer.rehearse(min(max(seconds, REHEARSAL_SECONDS[0]), REHEARSAL_SECONDS[1]))
        before = time.monotonic()
        if self.monitor:
            self._evaluate()
        return step_seconds, time.monotonic() - before

    def _affordable_steps(self, step_seconds: float, evaluation_seconds: float) -> int | None:
        recipe = self.recipe
        if recipe.max_minutes is None:
            return None
        evaluations = 2
        if not recipe.is_set("eval_steps"):
            evaluations = 1 + plan.AUTO_EVALUATIONS
        elif recipe.eval_steps:
            step_seconds += evaluation_seconds / recipe.eval_steps
        overhead = time.monotonic() - self.started + evaluations * evaluation_seconds + EXPORT_SECONDS
        steps = int((60 * recipe.max_minutes - overhead) * (1 - SAFETY_SHARE) / step_seconds)
        steps = broadcast_object_list([steps])[0]
        if steps < 1:
            raise UsageError(
                f"max_minutes {recipe.max_minutes:g} leaves no time to train: start-up, evaluation and export "
                f"take {overhead:.0f} s, and a step {step_seconds:.2g} s. Allow more time."
            )
        return steps

    def _claim_repository(self) -> None:
        recipe = self.recipe
        claim_repository(
            str(recipe.hub_model_id), self.id, private=recipe.hub_private_repo, overwrite=recipe.hub_overwrite
        )

    def _push(self) -> str:
        recipe = self.recipe
        return push(
            self.folder,
            str(recipe.hub_model_id),
            private=recipe.hub_private_repo,
            overwrite=recipe.hub_overwrite,
        )

    def _save_recipe(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / RECIPE_FILE).write_text(recipe_text(self.recipe), encoding="utf-8")

    def _results(self) -> dict[str, Any]:
        results: dict[str, Any] = {"steps": self.trainer.step}
        if self.monitor:
            first, last = self.trainer.scores[0], self.trainer.scores[self.trainer.step]
            baselines = {"untrained": {"knn": first["knn"]}, "pixels": {"knn": last["knn_pixels"]}}
            results |= {"knn": last["knn"], "baselines": baselines, "protocol": self.monitor.describe()}
        return results

    def _export(self, results: dict[str, Any]) -> None:
        recipe = self.recipe
        for subfolder, model in self.trainer.objective.exports().items():
            export_model(model, self.folder / subfolder, self.id)
        export_processor(self.folder, recipe.model.image_size, recipe.data.image_mean, recipe.data.image_std)
        card = ModelCard(
            method=recipe.objective.title,
            summary=recipe.objective.summary,
            parameters=summary.count_parameters(self.trainer),
            data=self.data.source.public_name,
            dataset_id=self.data.source.hub_id,
            images=len(self.data.train),
            results=results,
            settings=recipe.public_settings(),
            licence=recipe.hub_license,
        )
        (self.folder / CARD_FILE).write_text(card.render(), encoding="utf-8")
        (self.folder / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n")
