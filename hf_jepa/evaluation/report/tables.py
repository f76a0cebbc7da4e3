"""The tables of scores, for the console, the card and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...hub.usage import TIME_POOLING_WORDS
from ..advice import describe_method, method_of
from ..metrics import ERROR, Accuracy, interval_of, metric_of, reported
from .page import Cell, Gallery

SUBJECT_TITLES = {
    "encoder": "This encoder",
    "adapted": "Adapted, and not kept",
    "start": "Starting weights",
    "untrained": "Untrained encoder",
    "pixels": "Raw pixels",
}
NAMED_CLASSES = 10
ABOUT_THE_START = "The starting weights are the parent at step 0: with the run's pooling and resolution, not centred."
MAX_CLASSES = 16
MAX_NAME_LENGTH = 24


def scores_with_intervals(
    scores: Mapping[str, Mapping[str, float]], probes: Sequence[str], queries: int
) -> dict[str, Any]:
    """Lay out the `probes`' scores, which are given by subject, with `baselines` and `intervals`."""
    intervals = {
        subject: {probe: interval_of(own, probe, queries) for probe in probes} for subject, own in scores.items()
    }
    return _nested({subject: reported(own, probes) for subject, own in scores.items()}) | {
        "intervals": _nested(intervals)
    }


def score_table(results: dict[str, Any]) -> str:
    """The probes' scores as a Markdown table, with 95% intervals, and how any other model was read."""
    rows = [[cell.replace("|", "\\|") for cell in row] for row in score_rows(results)]
    return "\n\n".join(
        filter(None, [markdown_table(rows), baseline_methods(results), "\n".join(recall_lines(results))])
    )


def recall_lines(results: Mapping[str, Any]) -> list[str]:
    """A line for each accuracy, with the recall of each class or of the lowest. An accuracy can hide a rare class."""
    lines = []
    for score, own in results.get("recall", {}).items():
        listed = ", ".join(f"{name} {recall:.1%}" for name, recall in list(own.items())[:NAMED_CLASSES])
        which = "each class" if len(own) <= NAMED_CLASSES else f"the lowest {NAMED_CLASSES} of {len(own):,} classes"
        lines.append(f"Recall of {which} ({score}): {listed}.")
    return lines


def score_rows(results: dict[str, Any]) -> list[list[str]]:
    """The cells of the table of scores. Beside other models, it also has each one's size and speed."""
    baselines, intervals = results["baselines"], results["intervals"]["baselines"]
    # Features that come without their pictures have no baselines.
    probes = [probe for probe in intervals.get("pixels", results["intervals"]) if probe != "baselines"]
    models = baselines.get("models", {})
    metric, errors = metric_of(results), [probe + ERROR for probe in probes if probe + ERROR in results]
    headings = [probe if metric.name == "accuracy" else f"{probe} {metric.title}" for probe in probes]
    headings += [name.replace(ERROR, " MAE") for name in errors]
    is_video = any("time_pooling" in method_of(own) for own in models.values())
    has_costs = bool(models) and "parameters" in results
    subjects = [(SUBJECT_TITLES["encoder"], results, results["intervals"])]
    for name, own in models.items():
        role = " (teacher)" if own.get("is_teacher") else (" (parent)" if own["is_parent"] else "")
        subjects.append((f"`{name}`{role}", own, intervals["models"][name]))
    subjects += [(title, baselines[key], intervals[key]) for key, title in SUBJECT_TITLES.items() if key in baselines]
    rows = [
        ["Features", *headings, *(["Parameters", f"ms per {'video' if is_video else 'image'}"] if has_costs else [])]
    ]
    for title, own, bounds in subjects:
        scores = [metric.with_interval(own[each], bounds[each]) for each in probes]
        scores += [f"{own[name]:.4g}" for name in errors]
        costs = [f"{own['parameters']:,}", f"{own['milliseconds']:g}"] if "parameters" in own else ["", ""]
        rows.append([title, *scores, *(costs if has_costs else [])])
    return rows


def segmentation_table(results: dict[str, Any]) -> str:
    """The segmentation probe's scores as a Markdown table, with a column for each subject."""
    baselines, ours = results["baselines"], results["segment"]
    others = {f"`{name}`".replace("|", "\\|"): own for name, own in baselines.get("models", {}).items()}
    others |= {title: baselines[key] for key, title in SUBJECT_TITLES.items() if key in baselines}
    subjects = {SUBJECT_TITLES["encoder"]: ours} | {
        title: own["segment"] for title, own in others.items() if "segment" in own
    }
    means = [Accuracy().with_interval(own["miou"], own["interval"]) for own in subjects.values()]
    rows = [["IoU", *subjects], ["Mean", *means]]
    rows += [[name, *(f"{own['iou'].get(name, 0):.1%}" for own in subjects.values())] for name in ours["iou"]]
    sizes = f"{ours['test_images']:,} images at {ours['image_size']} px; fitted to {ours['train_images']:,}"
    if ours["repeated_test_images"]:
        sizes += f"; of the test images that were given, {ours['repeated_test_images']:,} had copies among those"
    return f"{markdown_table(rows)}\n\nsegment: {sizes}; {ours['protocol']}. The masks are {ours['masks']}."


def baseline_methods(results: dict[str, Any]) -> str:
    """Say which pooling, centring and resolution was chosen for each model."""
    models = {f"`{name}`": own for name, own in results["baselines"].get("models", {}).items()}
    lines = [
        f"{name} is read with {describe_method(method_of(own))}."
        for name, own in ({SUBJECT_TITLES["encoder"]: results} | models).items()
        if "methods" in own
    ]
    if chosen := results.get("time_poolings"):
        each = "; ".join(f"{SUBJECT_TITLES[key].lower()}, {TIME_POOLING_WORDS[own]}" for key, own in chosen.items())
        lines.append(f"The training labels chose how clips are pooled: {each}.")
    if models and "start" in results["baselines"]:
        lines.append(ABOUT_THE_START)
    return "\n".join(lines)


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _nested(by_subject: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return by_subject["encoder"] | {"baselines": {name: own for name, own in by_subject.items() if name != "encoder"}}


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, names: Sequence[str | None]) -> Gallery:
    """Count what each class was taken for. Of many classes, those in the most mistakes are shown."""
    labels, predicted = labels[labels >= 0], predicted[labels >= 0]  # A class that the bank lacks has no name here.
    wrong = labels != predicted
    mistakes = np.bincount(np.concatenate([labels[wrong], predicted[wrong]]), minlength=len(names))
    shown = sorted(np.argsort(-mistakes, kind="stable")[:MAX_CLASSES].tolist(), key=lambda number: str(names[number]))
    has_others = len(shown) < len(names)
    titles = [Cell(str(names[number])[:MAX_NAME_LENGTH]) for number in shown]
    table = [[Cell(""), *titles, *([Cell("others")] if has_others else [])]]
    for title, number in zip(titles, shown, strict=True):
        taken_for = np.bincount(predicted[labels == number], minlength=len(names))
        counts = [*taken_for[shown], *([taken_for.sum() - taken_for[shown].sum()] if has_others else [])]
        table.append(
            [title, *(Cell(f"{count:,}" if count else "", count / max(1, taken_for.sum())) for count in counts)]
        )
    which = f" These are the {len(shown)} of {len(names):,} classes with the most mistakes." if has_others else ""
    return Gallery(
        "Confusion matrix", f"Each row is a true class, and each column what kNN took it for.{which}", table=table
    )
