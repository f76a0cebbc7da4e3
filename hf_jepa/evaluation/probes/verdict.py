"""The one-sentence verdict on a run's accuracy, and the warning when it gets worse."""

from ...training.progress import Scores
from ..health import is_supervised
from ..intervals import wilson_interval

WORSE = "Getting worse"
TRENDS = {1: "Learning", 0: "No clear gain", -1: WORSE}
STANDINGS = {1: "above", 0: "level with", -1: "below"}


def _differs(score: float, other: float, queries: int) -> int:
    """Return 1 if the confidence interval of `score` lies above `other`, -1 if it lies below, and otherwise 0."""
    low, high = wilson_interval(score, queries)
    return (other < low) - (other > high)


def _trend(first: Scores, latest: Scores, queries: int) -> str:
    knn, linear = (_differs(latest[probe], first[probe], queries) for probe in ("knn", "linear"))
    if knn < 0 < linear:  # usual early in a healthy run
        return "Mixed so far (the linear probe has gained)"
    return TRENDS[knn]


def regression_warnings(first: Scores, latest: Scores, queries: int) -> list[str]:
    if is_supervised(latest) or _trend(first, latest, queries) != WORSE:
        return []
    return [
        f"kNN accuracy has fallen from {first['knn']:.1%} at step 0 to {latest['knn']:.1%}, so training is harming the "
        "weights that it started from. Lower --learning_rate, or for I-JEPA and V-JEPA raise --ema_momentum."
    ]


def probe_verdict(first: Scores, latest: Scores, queries: int, is_healthy: bool) -> str:
    knn, start, pixels = latest["knn"], first["knn"], latest["knn_pixels"]
    trend = _trend(first, latest, queries) if is_healthy else "Something is wrong (see the warning)"
    standing = STANDINGS[_differs(knn, pixels, queries)]
    return f"{trend}: kNN accuracy is {knn:.1%}, from {start:.1%} at step 0, and {standing} raw pixels ({pixels:.1%})."


def classifier_verdict(latest: Scores, queries: int) -> str:
    accuracy, pixels = latest["accuracy"], max(latest["knn_pixels"], latest["linear_pixels"])
    low, high = wilson_interval(accuracy, queries)
    trend = "Learning" if low > latest["largest_class_share"] else "No better than always naming one class"
    return (
        f"{trend}: accuracy is {accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f}), "
        f"{STANDINGS[_differs(accuracy, pixels, queries)]} the better probe on raw pixels ({pixels:.1%})."
    )
