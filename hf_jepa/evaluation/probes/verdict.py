"""The one-sentence verdict on a run's accuracy, and the warning when it gets worse."""

from ..comparison import MIN_QUERIES, Standing
from ..evaluator import Judgement
from ..health import is_supervised
from ..intervals import wilson_interval

TRENDS = {
    Standing.ABOVE: "Learning",
    Standing.LEVEL: "No clear gain",
    Standing.BELOW: "Getting worse",
    Standing.UNKNOWN: "Too few labels to tell",
}
UNHEALTHY = "Something is wrong (see the warning)"


def _trend(judgement: Judgement) -> str:
    knn, linear = (judgement.against_first(probe).standing for probe in ("knn", "linear"))
    if (knn, linear) == (Standing.BELOW, Standing.ABOVE):  # usual early in a healthy run
        return "Mixed so far (the linear probe has gained)"
    return TRENDS[knn]


def regression_warnings(judgement: Judgement) -> list[str]:
    if is_supervised(judgement.latest) or _trend(judgement) != TRENDS[Standing.BELOW]:
        return []
    return [
        f"kNN accuracy has fallen from {judgement.first['knn']:.1%} at step 0 to {judgement.latest['knn']:.1%}, so "
        "training is harming the weights that it started from. Lower --learning_rate, or for I-JEPA and V-JEPA raise "
        "--ema_momentum."
    ]


def probe_verdict(judgement: Judgement) -> str:
    knn, start, pixels = judgement.latest["knn"], judgement.first["knn"], judgement.latest["knn_pixels"]
    trend = UNHEALTHY if judgement.warnings else _trend(judgement)
    test = judgement.against("knn", "knn_pixels")
    standing = f"{test.against('raw pixels')} ({pixels:.1%})"
    if test.standing is Standing.UNKNOWN and trend == TRENDS[Standing.UNKNOWN]:
        standing = f"raw pixels get {pixels:.1%}"
    return f"{trend}: kNN accuracy is {knn:.1%}, from {start:.1%} at step 0, and {standing}."


def classifier_verdict(judgement: Judgement) -> str:
    latest, queries = judgement.latest, len(judgement.per_query["accuracy"])
    accuracy, pixels = latest["accuracy"], max(("knn_pixels", "linear_pixels"), key=latest.__getitem__)
    low, high = wilson_interval(accuracy, queries)
    if low > latest["largest_class_share"]:
        trend = TRENDS[Standing.ABOVE]
    else:
        is_undecided = accuracy > latest["largest_class_share"] and queries < MIN_QUERIES
        trend = TRENDS[Standing.UNKNOWN] if is_undecided else "No better than always naming one class"
    standing = judgement.against("accuracy", pixels).against("the better probe on raw pixels")
    return (
        f"{trend}: accuracy is {accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f}), {standing} ({latest[pixels]:.1%})."
    )
