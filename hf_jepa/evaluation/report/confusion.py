"""The report's confusion matrix."""

from collections.abc import Sequence

import numpy as np

from .page import Cell, Gallery

MAX_CLASSES = 16
MAX_NAME_LENGTH = 24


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
