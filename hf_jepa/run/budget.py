"""Time budgets: estimates a run's duration from timed steps, and the number of steps that fit in `max_minutes`."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from accelerate.utils import broadcast_object_list

from ..common.errors import UsageError
from ..common.machine import Machine
from ..data.opening import RunData
from ..data.reading import ImageReader
from ..evaluation.features.eval_subset import affordable_bank_size, subset_sizes
from ..evaluation.parent_trial import ParentTrial
from ..objectives.facts import RunFacts
from ..recipe.schema import Recipe
from ..training.deadline import Deadline
from ..training.loop import TrainingLoop
from .plan import AUTO_EVALUATIONS

# Of `max_minutes`: the share spent on timing steps, and the share held back for an end that is slower than expected.
TIMING_SHARE = 0.005
SAFETY_SHARE = 0.01
SHORTEST_TIMING, LONGEST_TIMING = 1.0, 20.0
SCORING_SHARE = 0.1  # of `max_minutes`, for fitting the probes to raw pixels
# Of `max_minutes`, for encoding the scored images with a pretrained model: if nothing is trained, with labels, without
IDLE_SHARE, ENCODING_SHARE, HEALTH_SHARE = 0.6, 0.2, 0.02
TEACHER_SHARE = 0.1  # of `max_minutes`, for scoring a teacher
DECODING_SHARE = 0.05  # of `max_minutes`, for decoding the scored clips once
MIN_SCORED_IMAGES = 64
EXPORT_SECONDS = 2.0
REPORT_SECONDS = 0.3


@dataclass(frozen=True)
class StepTiming:
    step_seconds: float
    evaluation_seconds: float

    @classmethod
    def measure(cls, trainer: TrainingLoop, evaluate: Callable[[], object], max_minutes: float | None) -> "StepTiming":
        seconds = min(max(TIMING_SHARE * 60 * (max_minutes or 0), SHORTEST_TIMING), LONGEST_TIMING)
        step_seconds = trainer.time_steps(seconds)
        before = time.monotonic()
        evaluate()
        return cls(step_seconds, time.monotonic() - before + REPORT_SECONDS)

    def duration(self, recipe: Recipe) -> float:
        evaluations = 1 + (recipe.max_steps / recipe.eval_steps if recipe.eval_steps else 1)
        return recipe.max_steps * self.step_seconds + evaluations * self.evaluation_seconds + EXPORT_SECONDS

    def affordable_steps(self, recipe: Recipe, started: float) -> int | None:
        """How many steps fit into what is left of `max_minutes`. Every process must call this."""
        if recipe.max_minutes is None:
            return None
        evaluations = 1 if recipe.is_set("eval_steps") else AUTO_EVALUATIONS  # The one at step 0 is done.
        evaluations += bool(recipe.model.init_from)  # of the untrained baseline
        step_seconds = self.step_seconds + (self.evaluation_seconds / recipe.eval_steps if recipe.eval_steps else 0)
        overhead = time.monotonic() - started + evaluations * self.evaluation_seconds + EXPORT_SECONDS
        [steps] = broadcast_object_list([int((60 * recipe.max_minutes - overhead) * (1 - SAFETY_SHARE) / step_seconds)])
        if steps < 1:
            raise UsageError(
                f"max_minutes {recipe.max_minutes:g} leaves no time to train: start-up, evaluation and export "
                f"take {overhead:.0f} s, and a step {step_seconds:.2g} s. Allow more time."
            )
        return steps

    def deadline(self, minutes: float, started: float, most_steps: float) -> Deadline:
        """The deadline of a run that may take `minutes` from `started`, and no more than `most_steps`."""
        ends_at = started + 60 * minutes * (1 - SAFETY_SHARE) - EXPORT_SECONDS
        return Deadline(ends_at, 60 * minutes, most_steps, self.step_seconds, self.evaluation_seconds)


def fit_scoring_to_models(recipe: Recipe, data: RunData, facts: RunFacts) -> bool:
    """Score on fewer samples where decoding or encoding them would use up `max_minutes`. Returns whether it did."""
    settings, seconds = recipe.data, 60 * (recipe.max_minutes or 0)
    has_labels = any(len(table.class_names()) > 1 for table in data.tables.values() if table)
    # Without labels few are scored anyway, and a stream's first samples, which these sizes set, have other uses.
    if not seconds or settings.changed(["knn_bank_size", "knn_query_size"]) or not (has_labels or data.size):
        return False
    speed = _parents_scoring_speed(recipe, facts.trial, has_labels) if facts.trial else math.inf
    if has_labels:  # A baseline is taken to be as slow as the teacher.
        teacher_speed = facts.teacher_speed / recipe.model.num_frames
        speed = min(speed, TEACHER_SHARE * teacher_speed / (1 + len(recipe.baselines)))
    if facts.clip_seconds:
        speed = min(speed, DECODING_SHARE / facts.clip_seconds)
    images = max(MIN_SCORED_IMAGES, seconds * speed)
    if images >= settings.knn_bank_size + settings.knn_query_size:
        return False
    half = int(float(f"{images / (1 + has_labels):.2g}"))
    settings.knn_bank_size, settings.knn_query_size = half, min(half, settings.knn_query_size)
    return True


def _parents_scoring_speed(recipe: Recipe, parent: ParentTrial, has_labels: bool) -> float:
    """The number of images that can be scored for each second of `max_minutes`."""
    model = recipe.model
    sizes = [model.image_size] * 2  # at the start and at the end
    if has_labels:  # and the untrained encoder, and each baseline at up to two resolutions
        sizes += [model.image_size, *[*{model.image_size, parent.image_size}] * (1 + len(recipe.baselines))]
    passes = sum((size // model.patch_size) ** 2 + 1 for size in sizes) * model.num_hidden_layers
    passes *= model.num_frames // model.tubelet_size
    share = IDLE_SHARE if recipe.max_steps == 0 else ENCODING_SHARE if has_labels else HEALTH_SHARE
    return share * parent.passes_per_second / passes


def fit_scoring_to_budget(recipe: Recipe, data: RunData, reader: ImageReader, machine: Machine) -> None:
    """Score on fewer samples where the probes on many classes would use up `max_minutes`."""
    # A stream's first samples have already been chosen by these sizes.
    if recipe.max_minutes is None or machine.has_gpu or data.size is None:
        return
    bank_size, query_size = subset_sizes(reader)
    affordable = affordable_bank_size(data.train, data.targets, bank_size, SCORING_SHARE * 60 * recipe.max_minutes)
    if affordable < bank_size and not recipe.data.changed(["knn_bank_size"]):
        recipe.data.knn_bank_size, recipe.data.knn_query_size = affordable, query_size
