"""A dual encoder's scores as a table."""

from typing import Any

from ..report.tables import SUBJECT_TITLES, markdown_table
from .retrieval import DIRECTIONS, RECALLS

TITLES = {"map": "mAP", "ndcg": "nDCG", **{f"recall_at_{k}": f"Recall at {k}" for k in RECALLS}}
_WAYS = {"": "", **{f"_{direction}": f", {direction.replace('_', ' ')}" for direction in DIRECTIONS}}
NAMES = {f"{name}{way}": f"{title}{words}" for name, title in TITLES.items() for way, words in _WAYS.items()}
NAMES |= {"zero_shot": "Zero-shot accuracy"}
SKIPPED = tuple(f"skipped_queries_{direction}" for direction in DIRECTIONS)


def text_table(results: dict[str, Any]) -> str:
    """The scores as a Markdown table, followed by what they were measured on."""
    baselines = {name: results["baselines"][name] for name in ("start", "untrained") if name in results["baselines"]}
    subjects = {"encoder": results} | baselines
    rows = [["Score", *(SUBJECT_TITLES[subject] for subject in subjects)]]
    rows += [
        [title, *(f"{own[key]:.1%}" for own in subjects.values())] for key, title in NAMES.items() if key in results
    ]
    notes = [f"{name.replace('_', '-').capitalize()}: {text}." for name, text in results["text_protocols"].items()]
    if skipped := sum(results.get(key, 0) for key in SKIPPED):
        notes.append(f"Queries that mAP leaves out, because nothing matches them exactly: {skipped:,.0f}.")
    return "\n".join([markdown_table(rows), "", *notes])
