"""Signs of collapse that need no labels."""

from collections.abc import Callable, Mapping

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn import functional as F

from ..models.whitening import unwhitened
from .evaluator import Evaluator, Measurement, Results, Subject
from .features.eval_subset import EvalSubset

LOWEST_STD = 0.01
LOWEST_SHARE_OF_FIRST_STD = 1 / 3
LOWEST_RANK = 3.0
HIGHEST_TOP_TWO_SHARE = 0.99  # A little noise in many channels lifts the effective rank, but not this.
HIGHEST_POSITION_SHARE = 0.95
MIN_IMAGES = 16  # Fewer have a low rank and a high share of position whatever the encoder.

COLLAPSED = "The features have collapsed"
AGAINST_COLLAPSE = (
    "Lower --learning_rate, or raise --objective.sigreg_weight (LeJEPA) or --ema_momentum (I-JEPA and V-JEPA)."
)


class Health(Evaluator):
    """Checks for collapse. `targets_of` turns an encoder's tokens into its objective's prediction targets, if any."""

    shown = ("feature_std", "effective_rank")

    def __init__(self, subset: EvalSubset, targets_of: Callable[[Tensor], Tensor | None]) -> None:
        self.subset, self.targets_of = subset, targets_of

    def measure(self, subject: Subject) -> Measurement:
        moments: list[Tensor] = []

        def normalised_mean(exported: Tensor) -> Tensor:
            tokens = unwhitened(subject.model.base_model, exported)  # Whitening would hide a collapse.
            if (targets := self.targets_of(tokens)) is not None:
                sums = torch.stack([targets.sum(0), targets.square().sum(0)]).cpu().double()
                moments[:] = [sum(moments, sums)]
            return F.layer_norm(tokens, tokens.shape[-1:]).mean(1)

        scores = feature_health(self.subset.map_tokens(subject, normalised_mean))
        if sums := gather_object([moment.numpy() for moment in moments]):
            scores["position_share"] = position_share(*torch.from_numpy(sum(sums) / len(self.subset.items)))
        return Measurement(scores)

    def judge(self, results: Results) -> None:
        samples = len(self.subset.items)
        if results.step:
            results.warnings += health_warnings(results.latest, samples, results.first["feature_std"])
        if results.warnings:
            results.verdict = "Something is wrong: see the warning."
        elif samples < MIN_IMAGES:
            results.verdict = "Nothing can be said: there are no labels, and too few samples to check for collapse."
        else:
            results.verdict = "No sign of collapse. Without labels, that is all that can be said."


def feature_health(features: Tensor) -> dict[str, float]:
    """Measure the spread and rank of `features` (images, width), which are means of layer-normalised tokens."""
    centred = features.double() - features.double().mean(dim=0)
    images, width = centred.shape
    covariance = centred.T @ centred / max(1, images - 1)
    off_diagonal = covariance - covariance.diag().diag()
    singular = torch.linalg.svdvals(centred)
    shares = singular / singular.sum().clamp(min=1e-30)
    return {
        "feature_std": float(centred.square().mean(dim=0).sqrt().mean()),
        "effective_rank": float(torch.special.entr(shares).sum().exp()),
        "top_two_share": float(singular[:2].square().sum() / singular.square().sum().clamp(min=1e-30)),
        "feature_covariance": float((off_diagonal.square().sum() / max(1, width * (width - 1))).sqrt()),
    }


def position_share(mean: Tensor, mean_square: Tensor) -> float:
    """The share of the variance that knowing a token's position explains, from moments (cells, width) over images."""
    between = mean.var(dim=0, correction=0).sum()
    within = (mean_square - mean.square()).clamp(min=0).mean(dim=0).sum()
    return float(between / (between + within).clamp(min=1e-30))


def is_supervised(scores: Mapping[str, float]) -> bool:
    """Whether `scores` has a score from training on labels or captions, which says more than the probes do."""
    return any(name in scores for name in ("accuracy", "mean_average_precision", "r2", "map", "zero_shot"))


def health_warnings(scores: Mapping[str, float], images: int, first_std: float | None = None) -> list[str]:
    if images < MIN_IMAGES:
        return []
    warnings = []
    if first_std is not None and max(first_std, scores["feature_std"]) < LOWEST_STD:
        warnings.append(
            f"{COLLAPSED}, and were so before any training: the images look alike to the encoder. Check them, and "
            "data.image_mean and data.image_std."
        )
    elif scores["feature_std"] < max(LOWEST_STD, LOWEST_SHARE_OF_FIRST_STD * (first_std or 0)):
        warnings.append(
            f"{COLLAPSED}: their spread over images is down to {scores['feature_std']:.2g}. " + AGAINST_COLLAPSE
        )
    elif is_supervised(scores):
        pass  # Labels and captions rightly narrow the features down to a few directions.
    elif scores["effective_rank"] < LOWEST_RANK or scores["top_two_share"] > HIGHEST_TOP_TWO_SHARE:
        share = scores["top_two_share"]
        warnings.append(f"{COLLAPSED}: two directions hold {share:.0%} of their variance. {AGAINST_COLLAPSE}")
    if scores.get("position_share", 0) > HIGHEST_POSITION_SHARE:
        warnings.append(
            f"Position alone explains {scores['position_share']:.0%} of the targets, so the loss can fall with nothing "
            "learned about the images. Pass --objective.standardize_targets true, or raise --model.patch_size."
        )
    return warnings
