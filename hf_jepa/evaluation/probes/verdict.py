"""The one-sentence verdict on a run's scores, and the warning when it gets worse."""

from ..comparison import MIN_QUERIES, Standing
from ..evaluator import Results
from ..health import is_supervised
from ..metrics import ERROR, Metric, interval_of

TRENDS = {
    Standing.ABOVE: "Learning",
    Standing.LEVEL: "No clear gain",
    Standing.BELOW: "Getting worse",
    Standing.UNKNOWN: "Too few labels to tell",
}
UNHEALTHY = "Something is wrong (see the warning)"


def _trend(results: Results) -> str:
    knn, linear = (results.against_first(probe).standing for probe in ("knn", "linear"))
    if (knn, linear) == (Standing.BELOW, Standing.ABOVE):  # usual early in a healthy run
        return "Mixed so far (the linear probe has gained)"
    return TRENDS[knn]


def decline_warnings(results: Results, metric: Metric) -> list[str]:
    if is_supervised(results.latest) or _trend(results) != TRENDS[Standing.BELOW]:
        return []
    first, latest = (metric.text(scores["knn"]) for scores in (results.first, results.latest))
    return [
        f"kNN {metric.title} has fallen from {first} at step 0 to {latest}, so "
        "training is harming the weights that it started from. Lower --learning_rate, or for I-JEPA and V-JEPA raise "
        "--ema_momentum."
    ]


def probe_verdict(results: Results, metric: Metric) -> str:
    knn, start, pixels = map(
        metric.text, (results.latest["knn"], results.first["knn"], results.measured["pixels"].scores["knn"])
    )
    trend = UNHEALTHY if results.warnings else _trend(results)
    test = results.against("pixels", "knn")
    standing = f"{test.against('raw pixels')} ({pixels})"
    if test.standing is Standing.UNKNOWN and trend == TRENDS[Standing.UNKNOWN]:
        standing = f"raw pixels get {pixels}"
    return f"{trend}: kNN {metric.title} is {knn}, from {start} at step 0, and {standing}."


def classifier_verdict(results: Results, metric: Metric, chance: float) -> str:
    latest, name, queries = results.latest, metric.name, len(results.measured["encoder"].per_query[metric.name])
    interval, pixels = interval_of(latest, name, queries), results.measured["pixels"].scores
    probe = max(("knn", "linear"), key=pixels.__getitem__)
    if interval[0] > chance:
        trend = TRENDS[Standing.ABOVE]
    elif latest[name] > chance and queries < MIN_QUERIES:
        trend = TRENDS[Standing.UNKNOWN]
    else:
        trend = f"No better than {metric.guess}"
    score = metric.with_interval(latest[name], interval)
    standing = results.against("pixels", name, probe).against("the better probe on raw pixels")
    error = f" The mean absolute error is {latest[name + ERROR]:.4g}." if name + ERROR in latest else ""
    return f"{trend}: {metric.title} is {score}, {standing} ({metric.text(pixels[probe])}).{error}"
