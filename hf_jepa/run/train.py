"""The one place that wires data, objective and trainer together."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ..backbones.parent import Parent
from ..backbones.vit.stock_formats import model_type_of
from ..backbones.whitening import Calibration
from ..common.console import say
from ..common.errors import HoldsVideos, UsageError
from ..common.machine import Machine, keep_freed_memory, peak_memory
from ..data.captions import without_captions
from ..data.loading import TrainingData
from ..data.opening import RunData, open_data
from ..data.settings import FROM_PYTHON
from ..data.survey import survey
from ..data.unreadable import UnreadableFiles
from ..data.video.reading import reader_for
from ..hub.push import check_licence, claim_repository, push
from ..objectives.custom.parts import Parts
from ..objectives.custom.settings import CustomSettings
from ..recipe.schema import Recipe
from ..recipe.yaml_file import RECIPE_FILE, recipe_text
from ..training.checkpoints import files
from ..training.checkpoints.store import CheckpointStore
from ..training.devices import join_processes
from ..training.faults import explained_faults
from ..training.interruption import Interrupted
from ..training.objective import Objective
from ..training.processes import on_main_process
from ..training.progress import Progress
from ..training.trainer import Trainer
from . import parent as warm_start
from . import plan, summary
from .budget import Pace
from .data import cache_latents, fill_cache, with_cache
from .first_run import PARENT_FOLDER, parent_recipe
from .folder import LOCK_FILE, FolderLock, check_free
from .monitoring.starting import start_watching
from .publish import write_export
from .record import RunRecord
from .resume import claim_mirrors, find_checkpoint, mirrors_of, output_folder


def train(
    recipe: Recipe | None = None,
    *,
    dataset: Any = None,
    eval_dataset: Any = None,
    objective: Callable[[Parts], Objective] | None = None,
) -> dict[str, Any]:
    """Run a recipe and return what `results.json` holds, with `output_dir`.

    `dataset` and `eval_dataset` take the place of `data.train` and `data.eval`. Each is a data set of `datasets`
    or of torch. `objective` takes the place of `objective.name`: it is your own class, which takes `Parts`.
    """
    if not isinstance(recipe, Recipe | None):
        raise UsageError(f"`train` takes a Recipe, such as Recipe(max_minutes=30), not a {type(recipe).__name__}.")
    return train_since(time.monotonic(), recipe or Recipe(), dataset, eval_dataset, objective)


def train_since(
    started: float, recipe: Recipe, dataset: Any = None, eval_dataset: Any = None, make_objective: Any = None
) -> dict[str, Any]:
    """`max_minutes` counts from the `time.monotonic()` that is `started`."""
    recipe = recipe.model_copy(deep=True)
    if make_objective is not None:
        recipe.objective = CustomSettings.in_place_of(recipe.objective)
    with ExitStack() as cleanup:
        run = _Run(recipe, cleanup)
        if isinstance(run.recipe.objective, CustomSettings):
            run.recipe.objective.make_with(make_objective)
        with explained_faults(run.recipe):
            if run.lacks_a_parent() and not run.recipe.dry_run:  # which makes do with random weights
                run.make_parent(dataset, eval_dataset, started)
            run.open_data(dataset, eval_dataset)
            run.build(started)
            pace = run.plan(started)
            return run.report_dry_run(pace) if pace and run.recipe.dry_run else run.execute()


class _Run:
    def __init__(self, recipe: Recipe, cleanup: ExitStack) -> None:
        """Find the folder and the checkpoint, which has its say in the recipe."""
        self.recipe, self.cleanup = recipe, cleanup
        self.asked = recipe.flat(only_given=True)
        self.state = join_processes()
        self.machine = Machine.detect(self.state.device, self.state.num_processes)
        self.folder = on_main_process(lambda: output_folder(recipe))
        self.lock = FolderLock(self.folder)
        cleanup.callback(self.lock.release)

        self.checkpoint: files.Checkpoint | None = None
        self.record: RunRecord | None = None
        if found := on_main_process(self._find_checkpoint):
            self.checkpoint = files.read(found)
            self.record = RunRecord.from_checkpoint(self.checkpoint)
            is_fork = found.parent.resolve() != self.folder.resolve()
            if is_fork:
                self.checkpoint.progress["counters"]["run_id"] = on_main_process(lambda: Progress().run_id)
            self.recipe, self.asked = self.record.continued(self.asked, self.state.num_processes, is_fork)
            say(f"Resuming from {found}.")
        self.recipe.output_dir = str(self.folder)
        self.lineage = self.record.lineage if self.record else None
        self.parent: Parent | None = None
        self.start = ""  # for the plan

    def lacks_a_parent(self) -> bool:
        recipe = self.recipe
        return bool(recipe.objective.first_run()) and not (recipe.model.init_from or self.record)

    def make_parent(self, dataset: Any, eval_dataset: Any, started: float) -> None:
        """By a run of its own in a subfolder, which is resumed when this one is."""
        recipe, folder = self.recipe, self.folder / PARENT_FOLDER
        with ExitStack() as cleanup:  # so that a mistake in this run's settings does not wait for that one's end
            trial = _Run(recipe.model_copy(deep=True, update={"dry_run": True}), cleanup)
            trial.open_data(dataset, eval_dataset)
            trial.build(started)
        del trial
        say(f"No model.init_from is named, so an encoder is pretrained first, in {folder}.")
        try:
            train(parent_recipe(recipe, self.asked, folder), dataset=dataset, eval_dataset=eval_dataset)
        except Interrupted as stop:
            stop.output_dir = str(self.folder)
            raise
        recipe.model.init_from = str(folder)

    def open_data(self, dataset: Any, eval_dataset: Any) -> None:
        settings = self.recipe.data
        if dataset is not None:
            settings.train = [FROM_PYTHON]
        settings.expect_captions(self.recipe.objective.needs_captions, self.recipe.objective.title)
        settings.eval = settings.eval if eval_dataset is None else FROM_PYTHON
        with self.state.local_main_process_first():
            self.data = self._open_either_media(dataset, eval_dataset)
        settings = self.recipe.data
        if self.recipe.objective.needs_labels:
            self.recipe.objective.see_labels(self.data.class_names)
        if self.record:
            self.record.check_data(self.data)
            self.recipe.objective.restore_files(self.record.files)
        elif name := self.recipe.objective.parent_name(self.recipe.model):
            self._open_parent(name)  # before the survey, since it says how to read pixels
        lacking = without_captions(self.data.train) if settings.reads_captions else {}
        self.unreadable = UnreadableFiles(settings.max_unreadable, lacking)
        self.survey = survey(self.data.train, self.data.size, settings, self.unreadable)

    def build(self, started: float) -> None:
        """Everything else that can refuse the recipe, with nothing written yet."""
        recipe = self.recipe
        plan.resolve(recipe, self.survey, self.machine)
        torch.set_num_threads(recipe.num_threads)
        keep_freed_memory()

        torch.manual_seed(recipe.seed)
        if self.parent:
            objective, self.parent = warm_start.build_on(self.parent, recipe), None  # as large as the model
        else:
            objective = recipe.objective.build(recipe.model, recipe.data)
        reader = reader_for(recipe.data, recipe.model.image_size, recipe.model.num_frames)
        reader = with_cache(reader, recipe, self.cleanup)
        self.calibration = Calibration(self.data.train, reader, recipe.model.hidden_size)
        if recipe.model.whiten_patches and not self.checkpoint:
            self.calibration.whiten_patches(objective)
        data = TrainingData(self.data.sampler, self.data.size, reader, self.unreadable, recipe.objective.needs_labels)
        self.trainer = Trainer(objective, data, recipe)
        fill_cache(reader, self.data, recipe, self.machine, started)
        self.watch = start_watching(recipe, self.data, self.trainer, self.lineage, self.calibration)
        if self.checkpoint and not recipe.dry_run:
            self.trainer.restore(self.checkpoint)
        self.checkpoint = None  # as large as the model several times over
        if not recipe.dry_run:
            on_main_process(self._claim_remote_places)
        cache_latents(self.trainer, self.data, recipe, self.watch.models)

    def plan(self, started: float) -> Pace | None:
        recipe = self.recipe
        timed = recipe.max_minutes is not None or recipe.dry_run
        pace = Pace.measure(self.trainer, self.watch.measure, recipe.max_minutes) if timed else None
        plan.resolve_length(recipe, self.survey, self.machine, pace.affordable_steps(recipe, started) if pace else None)
        say(summary.plan_text(recipe, self.data, self.machine, self.trainer, self.watch.describe(), self.start))
        return pace

    def report_dry_run(self, pace: Pace) -> dict[str, Any]:
        seconds, memory = pace.duration(self.recipe), peak_memory(self.state.device)
        say(summary.dry_run_text(pace.step_seconds, seconds, memory))
        if self.lacks_a_parent():
            say("That leaves out the pretraining of an encoder, which comes first as no model.init_from is named.")
        return {"expected_seconds": seconds, "peak_memory_gb": memory / 1e9}

    def execute(self) -> dict[str, Any]:
        recipe, trainer = self.recipe, self.trainer
        on_main_process(self._open_folder)
        record = RunRecord.of(recipe, self.asked, trainer.layout.global_batch, self.data, self.lineage)
        trainer.store = CheckpointStore(recipe, mirrors_of(recipe), *record.public_and_private())
        trainer.train()

        results, models = self.watch.results(), self.watch.models()
        if self.state.is_main_process:
            write_export(self.folder, models, recipe, self.data, results, trainer.progress.run_id, self.lineage)
            say(summary.closing_text(results, recipe, model_type_of(models[""].config)))
            if recipe.push_to_hub:
                say(f"Pushed to {push(self.folder, str(recipe.hub_model_id), **self._hub_options())}")
        return {**results, "output_dir": recipe.output_dir}

    def _open_either_media(self, dataset: Any, eval_dataset: Any) -> RunData:
        """A method that takes both images and videos looks for images first, unless a setting is only for video."""
        recipe, objective, as_given = self.recipe, self.recipe.objective, self.recipe.data.model_copy(deep=True)
        try:
            recipe.data.expect(objective.media or recipe.implied_media, objective.title)
            return open_data(recipe.data, dataset, eval_dataset, objective.needs_labels)
        except HoldsVideos:
            if objective.media or as_given.is_set("media"):
                raise
            recipe.data = as_given
            recipe.data.expect("video", objective.title)
            return open_data(recipe.data, dataset, eval_dataset, objective.needs_labels)

    def _open_parent(self, name: str) -> None:
        with self.state.local_main_process_first():
            parent = Parent.open(name)
        self.parent = warm_start.inherit_settings(self.recipe, parent)
        self.lineage, self.start = parent.lineage, warm_start.describe(self.recipe, self.parent)
        if self.recipe.hub_license != parent.lineage.licence or len(parent.lineage.licences) > 1:
            for licence in parent.lineage.licences:
                say(f"Warning: {name} is under the terms of {licence}, which hub_license cannot lift.")

    def _find_checkpoint(self) -> Path | None:
        resuming = self.recipe.resume_from_checkpoint is not None
        if (self.folder / LOCK_FILE).exists() and not self.recipe.dry_run:
            self.lock.acquire()
        found = find_checkpoint(self.recipe, self.folder)
        if resuming and found is None:
            say(f"No checkpoint in {self.folder} yet: starting at step 0.")
        return found

    def _claim_remote_places(self) -> None:
        recipe, run_id = self.recipe, self.trainer.progress.run_id
        if recipe.push_to_hub:
            check_licence(recipe.hub_license)
            recipe.hub_model_id = claim_repository(str(recipe.hub_model_id), run_id, **self._hub_options())
        claim_mirrors(recipe, run_id)

    def _hub_options(self) -> dict[str, bool]:
        return {"private": self.recipe.hub_private_repo, "overwrite": self.recipe.hub_overwrite}

    def _open_folder(self) -> None:
        if not self.lock.is_held:
            self.lock.acquire()
            if self.record is None:
                check_free(self.folder, may_restart=bool(self.recipe.resume_from_checkpoint))  # as of now
        self.recipe.resume_from_checkpoint = None  # so that the saved recipe repeats the run
        (self.folder / RECIPE_FILE).write_text(recipe_text(self.recipe), encoding="utf-8")
