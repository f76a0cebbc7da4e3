"""Finding and scoring the other models that a run is compared with."""

from collections.abc import Iterator

import torch

from ..common.console import say
from ..common.errors import UsageError
from ..evaluation.baselines import Baseline, BaselineScores, find_baselines
from ..evaluation.probes.evaluator import RunProbes
from ..pretrained.video_encoder import VideoViews
from ..recipe.schema import Recipe


def find_run_baselines(recipe: Recipe, probes: RunProbes | None) -> list[Baseline]:
    """Find the models in `baselines`, if the run has labels. A teacher or an adapted parent is always one."""
    if recipe.baselines and not recipe.objective.trains_encoder:
        raise UsageError("baselines are scored beside an encoder, and this run trains none. Leave them out.")
    wants_parent = probes and (recipe.baselines or recipe.objective.fits_to_parent)
    parent = recipe.model.init_from if wants_parent else None
    found = find_baselines(recipe.baselines, parent, recipe.objective.inputs(recipe.model).teacher, recipe.data)
    return found if probes else []


def score_baselines(
    baselines: list[Baseline], recipe: Recipe, probes: RunProbes, device: torch.device
) -> list[BaselineScores]:
    """Score each baseline on the run's fixed samples. Only one is in memory at a time."""
    scored = []
    for loaded in _loaded(baselines, recipe, device):
        say(f"Scoring {loaded.saved.name} on {len(probes.data.items):,} {recipe.data.noun}.")
        for subject, encoder in loaded.encoders.items():
            probes.data.extract(subject, encoder.image_size)
        scored.append(loaded.score(probes.data.train_and_test, probes.measure_variant))
    return scored


def unscored_seconds(baselines: list[Baseline], recipe: Recipe, probes: RunProbes, device: torch.device) -> float:
    """Estimate from a few images how long `score_baselines` would take."""
    seconds = 0.0
    for loaded in _loaded(baselines, recipe, device):
        for subject in loaded.encoders:
            batch = torch.stack([subject.prepare(view) for view in probes.data.views[0][:4]])
            for _ in range(2):  # The first pass also checks the precision.
                subject.encode(batch, "mean")
            seconds += subject.encode.seconds * sum(map(len, probes.data.views))  # type: ignore[attr-defined]
    return seconds


def check_scoring_time(seconds: float, recipe: Recipe) -> None:
    if recipe.max_minutes and seconds > 60 * recipe.max_minutes:
        raise UsageError(
            f"Scoring the baselines would take about {seconds / 60:.2g} minutes, and max_minutes is "
            f"{recipe.max_minutes:g}. Allow more time, lower --data.knn_bank_size, or use `hf-jepa eval` later."
        )


def _loaded(baselines: list[Baseline], recipe: Recipe, device: torch.device) -> Iterator[Baseline]:
    bf16 = False if recipe.mixed_precision == "no" else None  # like our model, so that their times compare
    for baseline in baselines:
        try:
            yield baseline.loaded(
                recipe.data, recipe.model.image_size, device, VideoViews(num_frames=recipe.model.num_frames), bf16
            )
        except UsageError as error:
            if not baseline.is_parent:
                raise
            say(f"Warning: the parent is scored only as step 0. {error}")
