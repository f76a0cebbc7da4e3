"""How predictions are scored for each type of label: by accuracy, by mean average precision, or by R²."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..data.rng import Purpose, generator
from ..data.settings import LabelType

Z_95 = 1.959964
# In cross-validation each sample is also fitted to, so a lucky draw counts twice.
CROSS_VALIDATED_VARIANCE = 2
LOW, HIGH, ERROR = "_low", "_high", "_mae"  # after a score's name: its 95% interval, and the mean absolute error
MIN_RESAMPLES, MAX_RESAMPLES, MAX_RESAMPLED_VALUES = 30, 200, 20_000_000

Groups = np.ndarray | None  # of each query; None if each is its own
Weighted = Callable[[np.ndarray], float]  # a score, from the number of times that each query counts


class Metric(ABC):
    """Its `labels` come from `Targets.encode`. Its `predictions` are classes, or a value in place of each label."""

    name: str  # in the results
    title: str
    guess: str  # what `chance` is the score of
    lowest = 0.0

    def text(self, score: float) -> str:
        return f"{score:.1%}"

    def with_interval(self, score: float, interval: list[float]) -> str:
        return f"{self.text(score)} ({' to '.join(self.text(bound).rstrip('%') for bound in interval)})"

    def score(self, predictions: np.ndarray, labels: np.ndarray) -> float:
        return self.weighted(predictions, labels)(np.ones(len(labels)))

    def scores(
        self,
        name: str,
        predictions: np.ndarray,
        labels: np.ndarray,
        groups: Groups = None,
        is_cross_validated: bool = False,
    ) -> dict[str, float]:
        """Return the score under `name`, and any further figures under names that begin with it."""
        score = self.weighted(predictions, labels)
        return bootstrapped(name, score, len(labels), labels.size, self.lowest, groups, is_cross_validated)

    @abstractmethod
    def weighted(self, predictions: np.ndarray, labels: np.ndarray) -> Weighted: ...

    @abstractmethod
    def per_query(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """A byte for each query, higher being better, for paired tests."""

    @abstractmethod
    def chance(self, labels: np.ndarray) -> float:
        """The score to expect of the best guess that ignores the images."""


class Accuracy(Metric):
    name = title = "accuracy"
    guess = "always naming one class"

    def scores(
        self,
        name: str,
        predictions: np.ndarray,
        labels: np.ndarray,
        groups: Groups = None,
        is_cross_validated: bool = False,
    ) -> dict[str, float]:
        return accuracy_scores(name, predictions == labels, groups, is_cross_validated)

    def weighted(self, predictions: np.ndarray, labels: np.ndarray) -> Weighted:
        return lambda weights: float(weights @ (predictions == labels) / len(labels))

    def per_query(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return predictions == labels

    def chance(self, labels: np.ndarray) -> float:
        return float(np.bincount(labels[labels >= 0], minlength=1).max() / len(labels))


class MeanAveragePrecision(Metric):
    """Each tag ranks the queries. Tags that no query has are left out."""

    name, title, guess = "mean_average_precision", "mAP", "guessing"

    def weighted(self, predictions: np.ndarray, labels: np.ndarray) -> Weighted:
        order = np.argsort(-predictions, axis=0)
        hits, last_ties = np.take_along_axis(labels, order, 0), np.take_along_axis(_places(predictions), order, 0)

        def score(weights: np.ndarray) -> float:
            found = weights[order] * hits
            precision = found.cumsum(0) / weights[order].cumsum(0).clip(min=1)
            sums, totals = (found * np.take_along_axis(precision, last_ties, 0)).sum(0), found.sum(0)
            return float((sums[totals > 0] / totals[totals > 0]).mean()) if totals.any() else 0.0

        return score

    def per_query(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """How near the top a query comes in the rankings of its own tags."""
        heights = 1 - _places(predictions) / len(labels)
        return (255 * (heights * labels).sum(1) / labels.sum(1).clip(min=1)).astype(np.uint8)

    def chance(self, labels: np.ndarray) -> float:
        """The exact mean over random rankings, which among few queries is well above the tags' frequency."""
        queries, positives = len(labels), labels.sum(0)[labels.any(0)]
        if queries < 2 or not len(positives):
            return 1.0
        harmonic = (1 / np.arange(1, queries + 1)).sum()
        return float(((positives - 1 + (queries - positives) * harmonic / queries) / (queries - 1)).mean())


class RSquared(Metric):
    name, title, guess = "r2", "R²", "always giving the mean"
    lowest = -np.inf

    def text(self, score: float) -> str:
        return f"{score:.3f}"

    def scores(
        self,
        name: str,
        predictions: np.ndarray,
        labels: np.ndarray,
        groups: Groups = None,
        is_cross_validated: bool = False,
    ) -> dict[str, float]:
        error = float(abs(predictions - labels).mean())
        return super().scores(name, predictions, labels, groups, is_cross_validated) | {name + ERROR: error}

    def weighted(self, predictions: np.ndarray, labels: np.ndarray) -> Weighted:
        values, errors = labels[:, 0], (predictions - labels)[:, 0]

        def score(weights: np.ndarray) -> float:
            spread = weights @ (values - weights @ values / weights.sum()) ** 2
            return float(1 - weights @ errors**2 / spread) if np.ptp(values[weights > 0]) else 0.0

        return score

    def per_query(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return (255 / (1 + 4 * abs(predictions - labels)[:, 0] / (labels.std() or 1))).astype(np.uint8)

    def chance(self, labels: np.ndarray) -> float:
        return 0.0


METRICS: dict[LabelType, Metric] = {
    "multiclass": Accuracy(),
    "multilabel": MeanAveragePrecision(),
    "regression": RSquared(),
}


def metric_of(results: Mapping[str, Any]) -> Metric:
    """The metric of the probes' scores in the `results` of a run or of `evaluate`."""
    return next(metric for metric in METRICS.values() if metric.name == results.get("metric", Accuracy.name))


def interval_of(scores: Mapping[str, float], name: str, queries: int) -> list[float]:
    """The 95% interval of one of `Metric.scores`. It covers the choice of queries, and not the training seed."""
    if name + LOW in scores:
        return [round(scores[name + end], 4) for end in (LOW, HIGH)]
    return wilson_interval(scores[name], queries)


def reported(scores: Mapping[str, float], names: Sequence[str]) -> dict[str, float]:
    """The scores of these `names`, with their mean absolute errors if they have any."""
    return {key: scores[key] for key in (*names, *(name + ERROR for name in names)) if key in scores}


def accuracy_scores(name: str, hits: np.ndarray, groups: Groups, is_cross_validated: bool = False) -> dict[str, float]:
    """An accuracy. If its queries are not independent it has an interval of its own, which takes a group for one."""
    accuracy = float(hits.mean())
    sizes = np.ones(len(hits)) if groups is None else np.unique(groups, return_counts=True)[1]
    queries = sizes.sum() ** 2 / np.square(sizes).sum() / (CROSS_VALIDATED_VARIANCE if is_cross_validated else 1)
    if queries == len(hits):
        return {name: accuracy}
    low, high = wilson_interval(accuracy, queries)
    return {name: accuracy, name + LOW: low, name + HIGH: high}


def recalls(hits: np.ndarray, labels: Sequence[str | None]) -> dict[str, float]:
    """The share of each class's queries that are classified rightly, the lowest first."""
    totals, right = (
        Counter(map(str, labels)),
        Counter(str(label) for label, hit in zip(labels, hits, strict=True) if hit),
    )
    return dict(sorted(((name, right[name] / totals[name]) for name in totals), key=lambda each: each[::-1]))


def wilson_interval(accuracy: float, queries: float) -> list[float]:
    """Return the 95% Wilson interval of an accuracy."""
    spread = Z_95**2 / queries
    half = math.sqrt(spread * (accuracy * (1 - accuracy) + spread / 4))
    return [round(float(accuracy + spread / 2 + sign * half) / float(1 + spread), 4) + 0.0 for sign in (-1, 1)]


def bootstrapped(
    name: str,
    score: Weighted,
    queries: int,
    cost: int,
    lowest: float = 0.0,
    groups: Groups = None,
    is_cross_validated: bool = False,
) -> dict[str, float]:
    """A score of at most 1, with an interval from its spread over resampled groups. `cost` is the values it reads."""
    count = min(max(MAX_RESAMPLED_VALUES // max(1, cost), MIN_RESAMPLES), MAX_RESAMPLES)
    random, value = generator(0, Purpose.SUBSET), score(np.ones(queries))
    numbers = np.arange(queries) if groups is None or not np.ptp(groups) else np.unique(groups, return_inverse=True)[1]
    size = numbers.max() + 1
    resamples = (np.bincount(random.integers(size, size=size), minlength=size)[numbers] for _ in range(count))
    variance = float(np.var(list(map(score, resamples)))) * (CROSS_VALIDATED_VARIANCE if is_cross_validated else 1)
    half = Z_95 * math.sqrt(variance)
    return {name: value, name + LOW: max(lowest, value - half), name + HIGH: min(1.0, value + half)}


def _places(predictions: np.ndarray) -> np.ndarray:
    """Each query's place in each column's ranking, counted from 0. Ties all get the last of their places."""
    places = [np.searchsorted(np.sort(-column), -column, side="right") - 1 for column in predictions.T]
    return np.array(places, dtype=np.int64).reshape(predictions.shape[::-1]).T
