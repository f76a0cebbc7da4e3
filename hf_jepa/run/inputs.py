"""Opening what a run learns from: its data, and the model that it starts from."""

import math
import shlex
from typing import Any

import torch
from accelerate import PartialState

from ..common.console import say
from ..common.errors import HoldsVideos, UsageError
from ..common.fast_linear import use_fast_linears
from ..common.machine import Machine, asked_threads, keep_freed_memory
from ..common.processes import on_main_process
from ..data.formats import NO_CAPTION, UnreadableFiles
from ..data.opening import RunData, open_data
from ..data.resizing import Resizing
from ..data.settings import FROM_PYTHON
from ..data.sources.source import Listings
from ..data.survey import Survey, survey
from ..data.video.reading import reader_for
from ..evaluation.parent_trial import ParentTrial
from ..hub.lineage import Lineage
from ..objectives import OBJECTIVES
from ..pretrained.parent import Parent
from ..pretrained.teacher import Teacher
from ..recipe.schema import Recipe
from ..training.checkpoints.files import Checkpoint
from .parent import describe_start, inherit_settings
from .record import RunRecord

TRIAL_SHARE = 0.02  # of `max_minutes`


class RunInputs:
    """A run's data, parent and teacher. `plan.resolve` opens them in turn, as each settles "auto" values."""

    data: RunData
    unreadable: UnreadableFiles

    def __init__(
        self, dataset: Any, eval_dataset: Any, record: RunRecord | None, checkpoint: Checkpoint | None
    ) -> None:
        """`record` is that of the `checkpoint`, if the run is resumed."""
        self.dataset, self.eval_dataset, self.record = dataset, eval_dataset, record
        self.checkpoint_folder = checkpoint.folder if checkpoint else None
        self.known_unreadable = checkpoint.unreadable if checkpoint else {}
        self.lineage = record.lineage if record else None
        self.parent: Parent | None = None
        self.trial: ParentTrial | None = None
        self.teacher: Teacher | None = None
        self.teacher_speed = math.inf  # in images per second
        self.start = ""  # the plan's line about the parent

    def open_data(self, recipe: Recipe) -> None:
        settings = recipe.data
        if self.dataset is not None:
            settings.train = [FROM_PYTHON]
        settings.expect_captions(recipe.objective.needs_captions, recipe.objective.title)
        settings.eval = settings.eval if self.eval_dataset is None else FROM_PYTHON
        with PartialState().local_main_process_first():
            self.data = self._open_either_media(recipe)
        if recipe.objective.needs_labels:
            recipe.objective.set_targets(self.data.targets)
        if self.record:
            self.data = self.data.as_begun(self.record.fingerprints)
            self._check_same_data(self.record, recipe)

    def open_parent(self, recipe: Recipe) -> None:
        if self.record:  # It has all that a resumed run needs of its parent.
            recipe.objective.restore_files(self.record.files)
            recipe.data.resize_like(Resizing(*self.record.resizing))
        elif name := recipe.objective.parent_name(recipe.model):
            with PartialState().local_main_process_first():
                parent = Parent.open(name)
            self.parent = inherit_settings(recipe, parent, self.data.train)
            self.lineage, self.start = parent.lineage, describe_start(recipe, self.parent)
            _inherit_terms(recipe, name, parent.lineage)

    def open_teacher(self, recipe: Recipe) -> None:
        if (name := recipe.objective.teacher_name) is None:
            return
        with PartialState().local_main_process_first():
            self.teacher = Teacher.open(name, PartialState().device)
        recipe.objective.learn_from(self.teacher)
        recipe.data.fill(**self.teacher.reading())
        _inherit_terms(recipe, name, self.teacher.lineage)

    def credit_text_model(self, recipe: Recipe) -> None:
        """Take over the terms of the text model, which is known only once the objective is resolved."""
        if (lineage := recipe.objective.text_lineage) and not self.record:
            _inherit_terms(recipe, lineage.hub_id or "the text model", lineage)

    def survey(self, recipe: Recipe) -> Survey:
        train, lacking = self.data.train, {}
        if recipe.data.reads_captions and not train.is_costly_to_describe:  # Otherwise training finds them as it goes.
            lacking = {item.name: NO_CAPTION for item in train.items() if not item.captions}
        self.unreadable = UnreadableFiles(recipe.data.max_unreadable, lacking)
        found = survey(self.data.train, self.data.size, recipe.data, self.unreadable)
        self._unreadable_in_survey = dict(self.unreadable.reasons)
        return found

    def try_parent(self, recipe: Recipe, machine: Machine) -> ParentTrial | None:
        if self.parent is None or not recipe.objective.fits_to_parent:
            return None
        _prepare_for_timing(recipe, machine)
        if machine.device == "cpu":
            use_fast_linears(self.parent.encoder)
        seconds = TRIAL_SHARE * 60 * (recipe.max_minutes or math.inf)
        arguments = (self.parent, self.data.train, recipe.data, PartialState().device, machine.processes, seconds)
        with recipe.autocast(PartialState().device):
            self.trial = on_main_process(lambda: ParentTrial.run(*arguments))
        return self.trial

    def time_teacher(self, recipe: Recipe, machine: Machine) -> float:
        if self.teacher and recipe.max_minutes:
            _prepare_for_timing(recipe, machine)
            with recipe.autocast(PartialState().device):
                self.teacher_speed = machine.processes * on_main_process(self.teacher.images_per_second)
        return self.teacher_speed

    def inherit_resizing(self, recipe: Recipe) -> None:
        if self.parent and recipe.objective.trains_encoder and recipe.model.image_size == self.parent.image_size:
            recipe.data.resize_like(self.parent.resizing)

    def take_parent(self) -> Parent | None:
        """Return the parent and drop the reference to it, because it is as large as the model."""
        parent, self.parent = self.parent, None
        return parent

    def add_unreadable(self, reasons: dict[str, str]) -> None:
        """Count more of `data.train` as unreadable, and refuse it if that is too much."""
        self.unreadable.reasons |= reasons
        # Without those that a checkpoint lists, which may come from all of a stream.
        UnreadableFiles(self.unreadable.max_share, self._unreadable_in_survey | reasons).check(len(self.data.train))

    def _check_same_data(self, record: RunRecord, recipe: Recipe) -> None:
        reader = reader_for(recipe.data, recipe.model.image_size, recipe.model.num_frames)
        change = record.changed_listing(self.data) or self.data.replaced(record.contents, reader, self.known_unreadable)
        if not change:
            return
        if not recipe.objective.trains_encoder:
            raise UsageError(f"Cannot resume: {change}. Restore the data, or start a new run.")
        objective, start = recipe.objective, ["hf-jepa", "train", "--model.init_from", "weights"]
        if objective.name in OBJECTIVES:
            start += ["--objective.name", objective.name]
        if objective.teacher_name:
            start += ["--objective.teacher", objective.teacher_name]
        if recipe.data.is_video:
            start += ["--data.media", "video"]
        raise UsageError(
            f"Cannot resume: {change}. Restore the data, or start a new run from these weights:\n"
            f"  hf-jepa convert {shlex.quote(str(self.checkpoint_folder))} weights\n"
            f"  {shlex.join(start)} --data.train DATA"
        )

    def _open_either_media(self, recipe: Recipe) -> RunData:
        """Open the data. A method that takes images or videos tries images first, unless a video setting is given."""
        objective, as_given, listings = recipe.objective, recipe.data.model_copy(deep=True), Listings()
        try:
            recipe.data.expect(objective.media or recipe.implied_media, objective.title)
            return open_data(recipe.data, self.dataset, self.eval_dataset, objective.needs_labels, listings)
        except HoldsVideos:
            if objective.media or as_given.is_set("media"):
                raise
            recipe.data = as_given
            recipe.data.expect("video", objective.title)
            return open_data(recipe.data, self.dataset, self.eval_dataset, objective.needs_labels, listings)


def _inherit_terms(recipe: Recipe, name: str, lineage: Lineage) -> None:
    if recipe.hub_license == "unknown":
        recipe.hub_license = lineage.licence
    if recipe.hub_license != lineage.licence or len(lineage.licences) > 1:
        for licence in lineage.licences:
            say(f"Warning: {name} is under the terms of {licence}, which hub_license cannot lift.")


def _prepare_for_timing(recipe: Recipe, machine: Machine) -> None:
    torch.set_num_threads(recipe.num_threads if recipe.is_set("num_threads") else asked_threads() or machine.cores)
    keep_freed_memory()
