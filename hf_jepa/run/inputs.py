"""Opening what a run learns from, which is its data and the models that it starts from, and measuring them."""

import math
import shlex
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import PartialState

from ..common.console import say
from ..common.errors import UsageError
from ..common.fast_attention import use_fast_attention
from ..common.fast_linear import use_fast_linears
from ..common.machine import Machine, asked_threads, keep_freed_memory
from ..common.processes import on_main_process
from ..data.formats import NO_CAPTION, UnreadableFiles, UnreadableImage
from ..data.opening import RunData, open_data
from ..data.resizing import Resizing
from ..data.settings import FROM_PYTHON, ONE_KIND, VIDEO_KEYS
from ..data.sources.source import Listings
from ..data.survey import survey
from ..data.table import SampleTable
from ..data.video.reading import reader_for
from ..evaluation.features.eval_subset import sample_items
from ..evaluation.parent_trial import ParentTrial
from ..hub.lineage import Lineage
from ..objectives import OBJECTIVES
from ..objectives.facts import RunFacts
from ..pretrained.parent import Parent
from ..pretrained.teacher import Teacher
from ..pretrained.text_tower import TextTower
from ..recipe.schema import Recipe
from ..training.checkpoints.files import Checkpoint
from .parent import inherit_settings
from .plan import check_backbone, resolve_precision, with_pixels
from .record import RunRecord

TIMED_CLIPS = 6
TRIAL_SHARE = 0.02  # of `max_minutes`


@dataclass
class RunInputs:
    """A run's data, and what was measured of it and of the models that the run starts from."""

    data: RunData
    facts: RunFacts
    unreadable: UnreadableFiles
    unreadable_in_survey: dict[str, str]
    lineage: Lineage | None  # of the parent

    def add_unreadable(self, reasons: dict[str, str]) -> None:
        """Count more of `data.train` as unreadable, and refuse it if that is too much."""
        self.unreadable.reasons |= reasons
        # Without those that a checkpoint lists, which may come from all of a stream.
        UnreadableFiles(self.unreadable.max_share, self.unreadable_in_survey | reasons).check(len(self.data.train))


def open_run_data(recipe: Recipe, dataset: Any, eval_dataset: Any, checkpoint: Checkpoint | None) -> RunData:
    """Open the data, and note in `recipe` what it holds: images or videos, captions, a holdout, a type of label."""
    objective = recipe.objective
    if dataset is not None:
        recipe.data.train = [FROM_PYTHON]
    if eval_dataset is not None:
        recipe.data.eval = FROM_PYTHON
    recipe.data.expect_captions(objective.needs_captions, objective.title)
    with PartialState().local_main_process_first():
        data = _open_either_media(recipe, dataset, eval_dataset)
    if objective.needs_labels and not (recipe.data.has_classes or objective.is_classifier):
        raise UsageError(
            f"objective.name {objective.name} needs classes, and data.label_type is {recipe.data.label_type}."
        )
    return _as_begun(data, recipe, checkpoint) if checkpoint else data


def open_inputs(
    recipe: Recipe, data: RunData, machine: Machine, record: RunRecord | None, here: Machine | None = None
) -> RunInputs:
    """Open the models, and survey the data. `record` is that of a resumed run.

    If the run's `machine` is only described, `here` is the real one.
    """
    models, lineage = open_models(recipe, data.train, record)
    unreadable = UnreadableFiles(recipe.data.max_unreadable, _without_captions(data.train, recipe))
    found = survey(data.train, data.size, recipe.data, unreadable)
    facts = RunFacts(here or machine, found, data.targets, files=record.files if record else {}, **models)
    facts = replace(_with_timings(facts, recipe, data), machine=machine)
    return RunInputs(data, facts, unreadable, dict(unreadable.reasons), lineage)


def open_models(
    recipe: Recipe, images: SampleTable | None, record: RunRecord | None
) -> tuple[dict[str, Any], Lineage | None]:
    """The run's pretrained models by their names in the `RunFacts`, and the parent's lineage.

    What they leave no choice about is noted in `recipe`: the encoder's shape, how pixels are read, the licence.
    """
    parent, teacher, text_model, lineage = None, None, None, None
    if record:  # It has all that a resumed run needs of its parent.
        recipe.data.resize_like(Resizing(*record.resizing))
        lineage = record.lineage
    elif name := recipe.objective.inputs(recipe.model).parent:
        with PartialState().local_main_process_first():
            parent = Parent.open(name)
        parent, lineage = inherit_settings(recipe, parent, images), parent.lineage
        _inherit_terms(recipe, name, lineage)

    names = recipe.objective.inputs(recipe.model)  # The parent may have chosen the objective.
    if names.teacher:
        with PartialState().local_main_process_first():
            teacher = Teacher.open(names.teacher, PartialState().device, recipe.data.is_video)
        recipe.data.fill(**teacher.reading())
        _inherit_terms(recipe, names.teacher, teacher.lineage)
    if names.text_model and record:
        text_model = TextTower(record.files)
    elif names.text_model:
        text_model = TextTower.open(names.text_model)
        _inherit_terms(recipe, text_model.lineage.hub_id or "the text model", text_model.lineage)

    check_backbone(recipe)
    return {"parent": parent, "teacher": teacher, "text_model": text_model}, lineage


def _without_captions(train: SampleTable, recipe: Recipe) -> dict[str, str]:
    if not recipe.data.reads_captions or train.is_costly_to_describe:  # Training then finds them as it goes.
        return {}
    return {item.name: NO_CAPTION for item in train.items() if not item.captions}


def _with_timings(facts: RunFacts, given: Recipe, data: RunData) -> RunFacts:
    """Time the decoding of clips, try a parent that is to be adapted, and time a teacher, in the run's precision."""
    recipe, machine, device = with_pixels(given, facts), facts.machine, PartialState().device
    resolve_precision(recipe, facts)
    torch.set_num_threads(recipe.num_threads if recipe.is_set("num_threads") else asked_threads() or machine.cores)
    keep_freed_memory()
    if recipe.data.is_video and recipe.objective.reads_frames and recipe.max_minutes:
        facts = replace(facts, clip_seconds=on_main_process(lambda: _seconds_to_decode(data.train, recipe)))
    if facts.parent and recipe.objective.fits_to_parent:
        if machine.device == "cpu":
            use_fast_linears(facts.parent.encoder)
            use_fast_attention(facts.parent.encoder)
        seconds = TRIAL_SHARE * 60 * (recipe.max_minutes or math.inf)
        arguments = (facts.parent, data.train, recipe.data, recipe.model.num_frames, device, machine.processes, seconds)
        with recipe.autocast(device):
            facts = replace(facts, trial=on_main_process(lambda: ParentTrial.run(*arguments)))
    if facts.teacher and recipe.max_minutes:
        with recipe.autocast(device):
            facts = replace(facts, teacher_speed=machine.processes * on_main_process(facts.teacher.images_per_second))
    return facts


def _seconds_to_decode(videos: SampleTable, recipe: Recipe) -> float:
    """The mean time that a few clips take to read."""
    reader = reader_for(recipe.data, num_frames=recipe.model.num_frames, stretches=True)
    items, started = sample_items(videos, TIMED_CLIPS, labelled=False), time.monotonic()
    for item in items:
        with suppress(UnreadableImage):  # The survey and the training loop report it.
            reader.read(item)
    return (time.monotonic() - started) / len(items)


def _open_either_media(recipe: Recipe, dataset: Any, eval_dataset: Any) -> RunData:
    """A method that takes both tries images first, unless a setting for videos is given."""
    objective, settings, listings = recipe.objective, recipe.data, Listings()
    if objective.media:
        settings.expect(objective.media, objective.title)
    elif settings.changed(VIDEO_KEYS) or recipe.model.num_frames > 1:
        settings.fill(media="video")

    def open_a_copy() -> RunData:  # What it fills in for images need not fit videos.
        return open_data(settings.model_copy(deep=True), dataset, eval_dataset, objective.needs_labels, listings)

    advice = f"{objective.title} takes images. Leave objective.name out, or pass --objective.name vjepa."
    data = settings.opened_as_either(open_a_copy, objective.title, advice if objective.media else ONE_KIND)
    recipe.data = data.settings
    recipe.data.fill(media=settings.media)
    return data


def _as_begun(data: RunData, recipe: Recipe, checkpoint: Checkpoint) -> RunData:
    """The data as the run of `checkpoint` had it. Other data is refused."""
    record, objective = RunRecord.from_checkpoint(checkpoint), recipe.objective
    data = data.as_begun(record.fingerprints)
    reader = reader_for(recipe.data, recipe.model.image_size, recipe.model.num_frames)
    change = record.changed_listing(data) or data.replaced(record.contents, reader, checkpoint.unreadable)
    if not change:
        return data
    if not objective.trains_encoder:
        raise UsageError(f"Cannot resume: {change}. Restore the data, or start a new run.")
    start = ["hf-jepa", "train", "--model.init_from", "weights"]
    if objective.name in OBJECTIVES:
        start += ["--objective.name", objective.name]
    if teacher := objective.inputs(recipe.model).teacher:
        start += ["--objective.teacher", teacher]
    if recipe.data.is_video:
        start += ["--data.media", "video"]
    raise UsageError(
        f"Cannot resume: {change}. Restore the data, or start a new run from these weights:\n"
        f"  hf-jepa convert {shlex.quote(str(checkpoint.folder))} weights\n"
        f"  {shlex.join(start)} --data.train DATA"
    )


def _inherit_terms(recipe: Recipe, name: str, lineage: Lineage) -> None:
    if recipe.hub_license == "unknown":
        recipe.hub_license = lineage.licence
    if recipe.hub_license != lineage.licence or len(lineage.licences) > 1:
        for licence in lineage.licences:
            say(f"Warning: {name} is under the terms of {licence}, which hub_license cannot lift.")
