"""The layout of scores in `results.json` and in what `evaluate` returns, and their Markdown tables."""

from typing import Any

from ..intervals import wilson_interval

SUBJECT_TITLES = {
    "encoder": "This encoder",
    "start": "Starting weights",
    "untrained": "Untrained encoder",
    "pixels": "Raw pixels",
}


def scores_with_intervals(scores: dict[str, dict[str, float]], test_images: int) -> dict[str, Any]:
    """Accuracies by subject and probe, laid out with `baselines` and `intervals`."""
    intervals = {
        subject: {probe: wilson_interval(score, test_images) for probe, score in own.items()}
        for subject, own in scores.items()
    }
    return _nested(scores) | {"intervals": _nested(intervals)}


def score_table(results: dict[str, Any]) -> str:
    """The probes' accuracies as a Markdown table, with 95% intervals."""
    probes = list(results["baselines"]["pixels"])
    rows = [["Features", *probes]]
    for subject, title in SUBJECT_TITLES.items():
        if subject != "encoder" and subject not in results["baselines"]:
            continue
        scores, intervals = (each["baselines"].get(subject, each) for each in (results, results["intervals"]))
        rows.append(
            [
                title,
                *(
                    f"{scores[probe]:.1%} ({100 * intervals[probe][0]:.1f} to {100 * intervals[probe][1]:.1f})"
                    for probe in probes
                ),
            ]
        )
    return markdown_table(rows)


def markdown_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _nested(by_subject: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return by_subject["encoder"] | {"baselines": {name: own for name, own in by_subject.items() if name != "encoder"}}
