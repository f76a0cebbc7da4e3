"""A run's baseline models, and the promise that adapting never exports a model that scored below its parent."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..backbones.architectures import backbone_class
from ..backbones.vit.backbone import Vit
from ..common.console import say
from ..common.errors import UsageError
from ..data.resizing import Resizing
from ..evaluation.advice import describe_method, recommendation
from ..evaluation.baselines import VALIDATION, Baseline, BaselineScores, Variant, best_variant, find_baselines
from ..evaluation.evaluator import Measurement, merged
from ..evaluation.features.eval_subset import EvalSubset
from ..evaluation.metrics import metric_of
from ..evaluation.probes.evaluator import RunProbes
from ..evaluation.run_context import RunContext
from ..hub.usage import POOLING_WORDS
from ..recipe.schema import Recipe
from ..training.progress import Scores
from .publish import Export

MIN_IMAGES_TO_CENTER = 32  # The mean of fewer is mostly noise.


def find_run_baselines(recipe: Recipe, probes: RunProbes | None) -> list[Baseline]:
    """Find the models in `baselines`, if the run has labels. A teacher or an adapted parent is always one."""
    if recipe.baselines and (recipe.data.is_video or not recipe.objective.trains_encoder):
        raise UsageError("baselines are scored beside an image encoder, and this run trains none. Leave them out.")
    wants_parent = probes and (recipe.baselines or recipe.objective.fits_to_parent)
    parent = recipe.model.init_from if wants_parent else None
    found = find_baselines(recipe.baselines, parent, recipe.objective.teacher_name)
    return found if probes else []


def score_baselines(
    baselines: list[Baseline], recipe: Recipe, probes: RunProbes, device: torch.device
) -> list[BaselineScores]:
    """Score each baseline on the run's fixed samples. Only one is in memory at a time."""
    scored = []
    for loaded in _loaded(baselines, recipe, device):
        say(f"Scoring {loaded.saved.name} on {len(probes.data.items):,} images.")
        for subject, encoder in loaded.encoders.items():
            with recipe.autocast(device):  # as our model is, so that their times compare
                probes.data.extract(subject, encoder.image_size)
        scored.append(loaded.score(probes.data.train_and_test, probes.measure_variant))
    return scored


def unscored_seconds(baselines: list[Baseline], recipe: Recipe, probes: RunProbes, device: torch.device) -> float:
    """Estimate from a few images how long `score_baselines` would take."""
    seconds = 0.0
    for loaded in _loaded(baselines, recipe, device):
        for subject in loaded.encoders:
            with recipe.autocast(device):
                subject.encode(torch.stack([subject.prepare(view) for view in probes.data.views[0][:4]]), "mean")
            seconds += subject.encode.seconds * sum(map(len, probes.data.views))  # type: ignore[attr-defined]
    return seconds


def check_scoring_time(seconds: float, recipe: Recipe) -> None:
    if recipe.max_minutes and seconds > 60 * recipe.max_minutes:
        raise UsageError(
            f"Scoring the baselines would take about {seconds / 60:.2g} minutes, and max_minutes is "
            f"{recipe.max_minutes:g}. Allow more time, lower --data.knn_bank_size, or use `hf-jepa eval` later."
        )


def _loaded(baselines: list[Baseline], recipe: Recipe, device: torch.device) -> Iterator[Baseline]:
    for baseline in baselines:
        try:
            yield baseline.loaded(recipe.data, recipe.model.image_size, device)
        except UsageError as error:
            if not baseline.is_parent:
                raise
            say(f"Warning: the parent is scored only as step 0. {error}")


def with_baselines(
    results: dict[str, Any], baselines: list[BaselineScores], probes: RunProbes, ours: Measurement, is_the_parent: bool
) -> dict[str, Any]:
    """Add the baselines to a run's results, and end its verdict with the model to use."""
    for baseline in baselines:
        results = merged(results, baseline.results(probes, ours))
    advice = recommendation(results, is_the_parent)
    return results | {"recommendation": advice, "verdict": f"{results['verdict']} {advice['text']}"}


@dataclass(frozen=True)
class CenteredParent:
    """The export of a guarded run with no steps and no labels to choose by.

    Centring usually helps a kNN search. It would spoil the match with a text encoder, so such parents stay as they are.
    """

    samples: EvalSubset

    @classmethod
    def find(cls, recipe: Recipe, samples: EvalSubset) -> "CenteredParent | None":
        is_left_alone = recipe.objective.guards_parent and not recipe.max_steps and not samples.has_labels
        may_center = len(samples.items) >= MIN_IMAGES_TO_CENTER and not recipe.model.is_vision_tower
        return cls(samples) if is_left_alone and may_center and backbone_class(recipe.model).can_whiten else None

    def describe(self, results: dict[str, Any]) -> dict[str, Any]:
        centred = f"The export is the parent, with its features centred on {len(self.samples.items):,} of the images."
        return results | {"verdict": f"{results['verdict']} {centred}"}

    def export(self, parent: Export, context: RunContext) -> Export:
        center = self.samples.features(context.subject(encoder := parent.models[""])).mean(dim=0)
        return replace(parent, models=parent.models | {"": Vit(encoder).shifted(-center, parent.readout.pooling)})


@dataclass(frozen=True)
class BetterParent:
    """The variant of the parent that is exported in place of a model that scored below it."""

    variant: Variant

    @staticmethod
    def candidates(baselines: list[BaselineScores], recipe: Recipe) -> list[Variant]:
        """The variants of the parent that an export could reproduce."""
        return [
            variant
            for baseline in baselines
            for variant in baseline.variants
            if baseline.is_parent and variant.sees_our_pixels
            if variant.center is None or backbone_class(recipe.model).can_whiten
            if variant.center is None or variant.pooling != "mean" or recipe.model.exports_normed_patches
        ]

    @classmethod
    def find(cls, variants: list[Variant], ours: Scores) -> "BetterParent | None":
        """The parent wins by a higher kNN score, or a higher mean of both probes. A test split has no say."""
        knn, linear = (VALIDATION + probe if VALIDATION + probe in ours else probe for probe in ("knn", "linear"))
        theirs = (best := best_variant(variants, knn)).scores
        return cls(best) if theirs[knn] > ours[knn] or theirs[knn] + theirs[linear] > ours[knn] + ours[linear] else None

    def describe(self, results: dict[str, Any], run_pooling: str) -> dict[str, Any]:
        """Make `results`, which already hold this variant's scores, say that they are the parent's."""
        variant, kept = self.variant, f"the parent, with {describe_method(self.variant.method())}"
        verdict = f"{results['verdict']} The export is {kept}."
        if adapted := results["baselines"].get("adapted"):
            metric = metric_of(results)
            knn, linear = (
                f"{metric.text(adapted[name])} against {metric.text(results[name])}" for name in ("knn", "linear")
            )
            scores = f"kNN {metric.title} {knn}, linear {linear}"
            verdict = f"Adapting did not beat the parent ({scores}), so the export is {kept}."
        words = POOLING_WORDS[run_pooling], POOLING_WORDS[variant.pooling]
        protocols = {probe: text.replace(*words) for probe, text in results["protocols"].items()}
        changes = {"verdict": verdict, "protocols": protocols, "is_the_parent": True}
        changes |= {"image_size": variant.image_size}
        changes |= {"milliseconds": variant.milliseconds} if "milliseconds" in results else {}
        return {key: value for key, value in results.items() if key not in ("health", "selection_score")} | changes

    def export(self, trained: Export, parent_encoder: Any) -> Export:
        variant, data = self.variant, trained.data.model_copy(deep=True)
        if variant.center is not None:
            parent_encoder = Vit(parent_encoder).shifted(-torch.tensor(variant.center), variant.pooling)
        data.resize_like(Resizing(*variant.resizing))
        readout = trained.readout._replace(image_size=variant.image_size, pooling=variant.pooling)
        return Export(trained.models | {"": parent_encoder}, readout, data)
