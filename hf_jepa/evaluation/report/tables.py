"""The layout of scores in `results.json` and in what `evaluate` returns, and their Markdown tables."""

from typing import Any

from ..advice import describe_method
from ..intervals import wilson_interval

SUBJECT_TITLES = {
    "encoder": "This encoder",
    "adapted": "Adapted, and not kept",
    "start": "Starting weights",
    "untrained": "Untrained encoder",
    "pixels": "Raw pixels",
}
ABOUT_THE_START = "The starting weights are the parent at step 0: with the run's pooling and resolution, not centred."


def scores_with_intervals(scores: dict[str, dict[str, float]], test_images: int) -> dict[str, Any]:
    """Accuracies by subject and probe, laid out with `baselines` and `intervals`."""
    intervals = {
        subject: {probe: wilson_interval(score, test_images) for probe, score in own.items()}
        for subject, own in scores.items()
    }
    return _nested(scores) | {"intervals": _nested(intervals)}


def score_table(results: dict[str, Any]) -> str:
    """The probes' accuracies as a Markdown table, with 95% intervals, and how any other model was read."""
    rows = [[cell.replace("|", "\\|") for cell in row] for row in score_rows(results)]
    return "\n\n".join(filter(None, [markdown_table(rows), baseline_methods(results)]))


def score_rows(results: dict[str, Any]) -> list[list[str]]:
    """The cells of the table of scores. Beside other models, it also has each one's size and speed."""
    baselines, intervals = results["baselines"], results["intervals"]["baselines"]
    probes, models = list(baselines["pixels"]), baselines.get("models", {})
    has_costs = bool(models) and "parameters" in results
    subjects = [(SUBJECT_TITLES["encoder"], results, results["intervals"])]
    for name, own in models.items():
        role = " (teacher)" if own.get("is_teacher") else " (parent)" * own["is_parent"]
        subjects.append((f"`{name}`{role}", own, intervals["models"][name]))
    subjects += [(title, baselines[key], intervals[key]) for key, title in SUBJECT_TITLES.items() if key in baselines]
    rows = [["Features", *probes, *["Parameters", "ms per image"] * has_costs]]
    for title, own, bounds in subjects:
        scores = [f"{own[each]:.1%} ({100 * bounds[each][0]:.1f} to {100 * bounds[each][1]:.1f})" for each in probes]
        costs = [f"{own['parameters']:,}", f"{own['milliseconds']:g}"] if "parameters" in own else ["", ""]
        rows.append([title, *scores, *costs * has_costs])
    return rows


def baseline_methods(results: dict[str, Any]) -> str:
    """Say which pooling, centring and resolution gave each other model its best scores."""
    lines = [
        f"`{name}` is at its best: "
        + "; ".join(f"{probe} with {describe_method(method)}" for probe, method in own["methods"].items())
        + "."
        for name, own in results["baselines"].get("models", {}).items()
    ]
    return "\n".join(lines + [ABOUT_THE_START] * bool(lines and "start" in results["baselines"]))


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _nested(by_subject: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return by_subject["encoder"] | {"baselines": {name: own for name, own in by_subject.items() if name != "encoder"}}
