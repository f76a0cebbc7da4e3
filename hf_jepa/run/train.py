"""One run from start to end: its folder, its checkpoint, its plan, its training and its export."""

import gc
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..backbones.whitening import WhiteningSample
from ..common.atomic import atomic_file, cleanup_on_sigterm
from ..common.console import say
from ..common.errors import NotFinite, UsageError
from ..common.machine import Machine, asked_precision, peak_memory
from ..common.processes import on_main_process
from ..common.scratch import remove_abandoned_folders
from ..data.loading import TrainingData
from ..data.reading import ImageReader
from ..data.samplers import ShuffledSampler
from ..data.video.reading import ClipReader, reader_for
from ..hub.push import check_licence, claim_repository, push
from ..objectives.custom import CustomSettings
from ..objectives.custom.parts import Parts
from ..objectives.method import FeatureCache, freeze_lower_stages
from ..recipe.schema import Recipe
from ..recipe.yaml_file import RECIPE_FILE, recipe_text
from ..training.checkpoints import files
from ..training.checkpoints.store import CheckpointStore, RunInfo
from ..training.devices import join_processes
from ..training.faults import explained_faults
from ..training.interruption import Interrupted
from ..training.loop import TrainingLoop
from ..training.objective import Objective
from ..training.progress import Progress
from . import plan, summary
from .budget import StepTiming, fit_scoring_to_budget, fit_scoring_to_models
from .cache import fill_cache, memory_cache, with_cache
from .folder import LOCK_FILE, FolderLock, check_free, previous_path
from .inputs import open_inputs, open_run_data
from .monitor import Monitor
from .parent import PARENT_FOLDER, describe_start, parent_recipe
from .publish import Publisher
from .record import RunRecord
from .resume import claim_mirrors, find_checkpoint, mirrors_of, output_folder, restarted


def train(
    recipe: Recipe | None = None,
    *,
    dataset: Any = None,
    eval_dataset: Any = None,
    objective: Callable[[Parts], Objective] | None = None,
) -> dict[str, Any]:
    """Train a model as `recipe` describes, and return the contents of `results.json`, plus `output_dir`.

    `dataset` and `eval_dataset` replace `data.train` and `data.eval`. Each is a Hugging Face or torch dataset.
    `objective` replaces `objective.name`: it is your own subclass of `Objective`, whose constructor takes `Parts`.
    """
    if not isinstance(recipe, Recipe | None):
        raise UsageError(f"`train` takes a Recipe, such as Recipe(max_minutes=30), not a {type(recipe).__name__}.")
    return train_since(time.monotonic(), recipe or Recipe(), dataset, eval_dataset, objective)


def train_since(
    started: float, recipe: Recipe, dataset: Any = None, eval_dataset: Any = None, make_objective: Any = None
) -> dict[str, Any]:
    """Like `train`, with `max_minutes` counted from `started`, a value of `time.monotonic()`."""
    recipe = recipe.model_copy(deep=True)
    if make_objective is not None:
        recipe.objective = CustomSettings.in_place_of(recipe.objective)
    if recipe.plan_for:
        from .forecast import forecast

        if isinstance(recipe.objective, CustomSettings):
            recipe.objective = recipe.objective.for_class(make_objective)
        return forecast(recipe, dataset, eval_dataset)
    with cleanup_on_sigterm(), ExitStack() as cleanup:
        run = _Run(recipe, cleanup, brings_data=dataset is not None)
        if isinstance(run.recipe.objective, CustomSettings):
            run.recipe.objective = run.recipe.objective.for_class(make_objective)
        cleanup.enter_context(explained_faults(run.recipe))
        if run.lacks_a_parent() and not run.recipe.dry_run:  # A dry run uses random weights instead.
            run.make_parent(dataset, eval_dataset, started)
        run.build(dataset, eval_dataset, started)
        timing = run.fix_length(started)
        return run.report_dry_run(timing) if timing and run.recipe.dry_run else run.execute()


class _Run:
    def __init__(self, recipe: Recipe, cleanup: ExitStack, brings_data: bool = False, is_trial: bool = False) -> None:
        """Find the output folder and any checkpoint, and merge the checkpoint's settings into the recipe."""
        self.recipe, self.cleanup = recipe, cleanup
        self.asked = recipe.flat(only_given=True)
        self.state = join_processes()
        remove_abandoned_folders()
        self.machine = Machine.detect(self.state.device, self.state.num_processes)
        self.folder = on_main_process(lambda: output_folder(recipe))
        self.lock = FolderLock(self.folder)
        cleanup.callback(self.lock.release)

        self.checkpoint: files.Checkpoint | None = None
        self.record: RunRecord | None = None
        self.starts_afresh = False  # where an earlier attempt may have left its recipe
        if found := on_main_process(self._find_checkpoint):
            self.checkpoint = files.read(found)
            self.record = RunRecord.from_checkpoint(self.checkpoint)
            is_fork = found.parent.resolve() != self.folder.resolve()
            if is_fork:
                self.checkpoint.progress["counters"]["run_id"] = on_main_process(lambda: Progress().run_id)
            self.recipe, self.asked = self.record.continued(self.asked, self.state.num_processes, is_fork)
            say(f"Resuming from {found}.")
        elif recipe.resume_from_checkpoint and not is_trial:
            restart = on_main_process(lambda: restarted(self.folder, self.asked, brings_data))
            self.recipe, self.asked = restart or (recipe, self.asked)
            self.starts_afresh = restart is None
        self.recipe.output_dir = str(self.folder)

    def lacks_a_parent(self) -> bool:
        inputs = self.recipe.objective.inputs(self.recipe.model)
        return bool(inputs.pretraining) and not (inputs.parent or self.record)

    def make_parent(self, dataset: Any, eval_dataset: Any, started: float) -> None:
        """Pretrain an encoder by a run of its own in a subfolder, which is resumed when this one is."""
        recipe, folder = self.recipe, self.folder / PARENT_FOLDER
        with ExitStack() as cleanup:  # A trial build finds mistakes in the settings before the long pretraining.
            trial = _Run(recipe.model_copy(deep=True, update={"dry_run": True}), cleanup, is_trial=True)
            trial.build(dataset, eval_dataset, started)
        places = {key: trial.recipe.flat()[key] for key in ("data.train", "data.eval")}  # They may be from Python.
        del trial
        say(f"No model.init_from is named, so an encoder is pretrained first, in {folder}.")
        pretraining = parent_recipe(recipe, self.asked, folder)
        # For a resume. Only what was given is saved, as a default that is written down would override a rule.
        given = {key: value for key, value in (self.asked | places).items() if key != "resume_from_checkpoint"}
        on_main_process(lambda: self._open_folder(given))
        try:
            train(pretraining, dataset=dataset, eval_dataset=eval_dataset)
        except Interrupted as stop:
            stop.output_dir = str(self.folder)
            raise
        recipe.model.init_from = str(folder)

    def build(self, dataset: Any, eval_dataset: Any, started: float) -> None:
        """Build the objective, trainer and monitor, and so run the checks that can reject the recipe."""
        given = self.recipe.model_copy(deep=True)
        try:
            self._plan(dataset, eval_dataset)
            self._build_method()
            self._build_around_method(started)
            self._try_fp16()
            return
        except NotFinite as error:
            if plan.precision_of(given, self.machine, 0) != "fp16":
                raise
            if given.fp16 or asked_precision():
                raise UsageError(f"{error} Or the model overflows in fp16, for which pass --fp16 false.") from error
        say("A pretrained model overflows in fp16, and this card has no bf16. So the run is in fp32, which is slower.")
        for name in ("inputs", "method", "trainer", "publisher", "monitor"):
            vars(self).pop(name, None)  # The card may not hold both attempts.
        gc.collect()
        given.fp16, self.recipe = False, given
        self.build(dataset, eval_dataset, started)

    def _try_fp16(self) -> None:
        """Some pretrained models, such as DINOv3 and T5, have activations beyond its range."""
        recipe = self.recipe
        inputs = recipe.objective.inputs(recipe.model)
        if recipe.fp16 and not self.record and (inputs.parent or inputs.teacher or inputs.text_model):
            if recipe.max_steps and not self.trainer.can_start():
                raise NotFinite("The loss is not finite before any training. Look for huge values in the images.")
            self.monitor.rehearse()

    def _plan(self, dataset: Any, eval_dataset: Any) -> None:
        """Open and measure the inputs, and choose the "auto" settings from those facts."""
        data = open_run_data(self.recipe, dataset, eval_dataset, self.checkpoint)
        inputs = self.inputs = open_inputs(self.recipe, data, self.machine, self.record)
        recipe = self.recipe = plan.resolve(self.recipe, inputs.facts)
        self.cleanup.enter_context(explained_faults(recipe))  # whose advice now knows the batch size
        if fit_scoring_to_models(recipe, data, inputs.facts) and (data.size is None or recipe.data.eval):
            # Those numbers choose a stream's first samples, which a resume must find again.
            data = open_run_data(recipe, dataset, eval_dataset, self.checkpoint)
        inputs.data = replace(data, settings=recipe.data)
        torch.set_num_threads(recipe.num_threads)

    def _build_around_method(self, started: float) -> None:
        """Build the reader, the trainer and the monitor, and do the work that comes once before training."""
        recipe, inputs, data, objective = self.recipe, self.inputs, self.inputs.data, self.method.objective
        reader = reader_for(recipe.data, recipe.model.image_size, recipe.model.num_frames, recipe.records_clips)
        reader = with_cache(reader, recipe, self.cleanup)
        whitening = WhiteningSample(data.train, reader, recipe.model.hidden_size)
        if isinstance(reader, ClipReader) and not (recipe.objective.reads_frames or recipe.model.frame_by_frame):
            reader = replace(reader, stretches=False)  # A video model learns at one pace, as published.
        if recipe.model.whiten_patches and not self.checkpoint:
            whitening.whiten_patches(objective)
        features = self.method.feature_cache(reader, data)
        self.trainer = self._build_trainer(objective, reader, features)
        fit_scoring_to_budget(recipe, data, reader, self.machine)
        fill_cache(reader, data, recipe, self.machine, started)
        self.publisher = Publisher(recipe, inputs, self.method, self.trainer)
        self.monitor = Monitor(self.publisher, self.record, whitening)
        if not recipe.dry_run:
            on_main_process(self._claim_remote_places)
        self.skipped_seconds = self.monitor.score_baselines()  # the work that a dry run leaves out
        if features:
            self.skipped_seconds += features.fill(self.monitor.models()[""], data.train, recipe.dataloader_num_workers)

    def fix_length(self, started: float) -> StepTiming | None:
        """Settle `max_steps` and print the plan. Returns the measured timing, if steps were timed."""
        recipe = self.recipe
        timed = (recipe.max_minutes is not None and recipe.max_steps > 0) or recipe.dry_run
        timing = StepTiming.measure(self.trainer, self.monitor.rehearse, recipe.max_minutes) if timed else None
        steps = timing.affordable_steps(recipe, started - self.skipped_seconds) if timing and recipe.max_steps else None
        if timing and steps and recipe.max_minutes:
            most_steps = plan.asked_steps(recipe, self.inputs.facts.survey, self.machine)
            self.trainer.deadline = timing.deadline(recipe.max_minutes, started, most_steps)
        plan.resolve_length(recipe, self.inputs.facts.survey, self.machine, steps)
        scoring = self.monitor.describe()
        say(summary.plan_text(recipe, self.inputs.data, self.machine, self.trainer, scoring, self.start))
        if warning := summary.resolution_warning(recipe, self.inputs.facts.survey.short_side):
            say(warning)
        return timing

    def report_dry_run(self, timing: StepTiming) -> dict[str, Any]:
        seconds, memory = timing.duration(self.recipe) + self.skipped_seconds, peak_memory(self.state.device)
        say(summary.dry_run_text(timing.step_seconds, seconds, memory))
        if self.lacks_a_parent():
            say("That leaves out the pretraining of an encoder, which comes first as no model.init_from is named.")
        return {"expected_seconds": seconds, "peak_memory_gb": memory / 1e9}

    def execute(self) -> dict[str, Any]:
        recipe, trainer = self.recipe, self.trainer
        on_main_process(self._open_folder)
        try:
            trainer.train()
        finally:
            if trainer.deadline and self.state.is_main_process:
                with suppress(OSError):  # The checkpoints have the corrected length too.
                    self._write_recipe(recipe)

        export, results = self.monitor.outcome()
        if self.state.is_main_process:
            self.publisher.write(self.folder, export, results)
            say(summary.closing_text(results, recipe, export))
            if recipe.push_to_hub:
                say(f"Pushed to {push(self.folder, str(recipe.hub_model_id), **self._hub_options())}")
        return {**results, "output_dir": recipe.output_dir}

    def _build_method(self) -> None:
        recipe, facts = self.recipe, self.inputs.facts
        torch.manual_seed(recipe.seed)
        self.method = recipe.build(facts)
        freeze_lower_stages(self.method.objective, recipe.model)
        self.start = describe_start(recipe, facts.parent, self.method.start) if facts.parent else ""
        # The parent is as large as the model. From here on, a new run is like a resumed one.
        self.inputs.facts = replace(facts, parent=None, files=self.method.files)

    def _build_trainer(self, objective: Objective, reader: ImageReader, features: FeatureCache | None) -> TrainingLoop:
        recipe, data = self.recipe, self.inputs.data
        decodes = features is None or features.reader is reader
        subset, reader = (features.subset, features.reader) if features else (None, reader)
        sampler, size = (ShuffledSampler(subset), len(subset)) if subset else (data.sampler, data.size)
        checkpoint, self.checkpoint = self.checkpoint, None  # Drop it: it is several times the model's size.
        batches = TrainingData(
            sampler,
            size,
            reader,
            self.inputs.unreadable,
            recipe.objective.needs_labels,
            source_size=data.size,
            cache=memory_cache(recipe, size if decodes else None, self.machine),
        )
        store = CheckpointStore(recipe, self._describe_run)
        resumed = None if recipe.dry_run else checkpoint
        return TrainingLoop(objective, batches, recipe, store, resumed, evaluate=lambda: self.monitor.evaluate())

    def _describe_run(self) -> RunInfo:
        batch = self.trainer.layout.global_batch
        record = RunRecord.of(self.recipe, self.asked, batch, self.inputs.data, self.inputs.facts, self.inputs.lineage)
        record = replace(
            record, baselines=self.monitor.baseline_scores, may_cross_validate=self.monitor.context.may_cross_validate
        )
        public, private = record.public_and_private()
        public["first_per_query"] = self.monitor.first_per_query  # not a copy, since step 0 is yet to be scored
        return RunInfo(public, private, mirrors_of(self.recipe))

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

    def _open_folder(self, settings: dict[str, Any] | None = None) -> None:
        if not self.lock.is_held:
            self.lock.acquire()
            if self.record is None:
                check_free(self.folder, may_restart=bool(self.recipe.resume_from_checkpoint))  # again, under the lock
        self.recipe.resume_from_checkpoint = None  # so that the saved recipe repeats the run
        path = self.folder / RECIPE_FILE
        if self.starts_afresh and path.exists():
            path.rename(previous_path(path))
        self.starts_afresh = False
        self._write_recipe(settings or self.recipe)

    def _write_recipe(self, recipe: Recipe | dict[str, Any]) -> None:
        with atomic_file(self.folder / RECIPE_FILE) as partial:
            partial.write_text(recipe_text(recipe), encoding="utf-8")
