"""A dual encoder's scores in `results.json`, as a table and in words."""

from collections.abc import Mapping
from typing import Any

from ..intervals import wilson_interval
from ..report.tables import ROWS, markdown_table
from .retrieval import DIRECTIONS, RECALLS
from .tasks import TextTasks

Scores = Mapping[str, float]

HEADLINES = ("map", "ndcg", "zero_shot")
TITLES = {"map": "mAP", "ndcg": "nDCG", **{f"recall_at_{k}": f"Recall at {k}" for k in RECALLS}}
_WAYS = {"": "", **{f"_{direction}": f", {direction.replace('_', ' ')}" for direction in DIRECTIONS}}
NAMES = {f"{name}{way}": f"{title}{words}" for name, title in TITLES.items() for way, words in _WAYS.items()}
NAMES |= {"zero_shot": "Zero-shot accuracy"}
SKIPPED = tuple(f"skipped_queries_{direction}" for direction in DIRECTIONS)
ALL_KEYS = (*NAMES, *SKIPPED, "map_margin")


def with_text_scores(results: dict[str, Any], by_subject: Mapping[str, Scores], tasks: TextTasks) -> dict[str, Any]:
    """`results`, which may have probes, with the scores of the "encoder" and of its baselines."""
    latest = by_subject["encoder"]
    baselines = dict(results.get("baselines", {}))
    for subject in by_subject.keys() - {"encoder"}:
        baselines[subject] = baselines.get(subject, {}) | _picked(by_subject[subject], *NAMES)
    return results | {
        **_picked(latest, *NAMES, *SKIPPED),
        "baselines": dict(sorted(baselines.items())),
        "intervals": results.get("intervals", {}) | _intervals(latest, tasks),
        "text_protocols": tasks.protocols(),
    }


def text_table(results: dict[str, Any]) -> str:
    """In Markdown, with what was scored."""
    subjects = {"encoder": results} | {name: own for name, own in results["baselines"].items() if name != "pixels"}
    rows = [["Score", *(ROWS[subject] for subject in subjects)]]
    rows += [
        [title, *(f"{own[key]:.1%}" for own in subjects.values())] for key, title in NAMES.items() if key in results
    ]
    notes = [f"{name.replace('_', '-').capitalize()}: {text}." for name, text in results["text_protocols"].items()]
    if skipped := sum(results.get(key, 0) for key in SKIPPED):
        notes.append(f"Queries that mAP leaves out, because nothing matches them exactly: {skipped:,.0f}.")
    return "\n".join([markdown_table(rows), "", *notes])


def text_verdict(first: Scores, latest: Scores, tasks: TextTasks, is_healthy: bool) -> str:
    key, title = ("map", "retrieval mAP") if "map" in latest else ("zero_shot", "zero-shot accuracy")
    low, high = _intervals(latest, tasks)[key]
    trend = "Learning" if first[key] < low else "Getting worse" if first[key] > high else "No clear gain"
    return (
        f"{trend if is_healthy else 'Something is wrong (see the warning)'}: {title} is {latest[key]:.1%} "
        f"({100 * low:.1f} to {100 * high:.1f}), from {first[key]:.1%} at step 0."
    )


def _intervals(scores: Scores, tasks: TextTasks) -> dict[str, list[float]]:
    intervals = {"zero_shot": wilson_interval(scores["zero_shot"], len(tasks.labelled))} if tasks.labelled else {}
    if "map" in scores:
        ends = (scores["map"] + sign * scores["map_margin"] for sign in (-1, 1))
        intervals["map"] = [round(min(max(end, 0.0), 1.0), 4) for end in ends]
    return intervals


def _picked(scores: Scores, *keys: str) -> dict[str, float]:
    return {key: scores[key] for key in keys if key in scores}
