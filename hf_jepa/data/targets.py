"""From labels, which travel as text, to the arrays that models are fitted to."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .settings import LabelType
from .table import UNLABELLED

VALUE = "value"  # the name of a regression's one output
PROBLEM_TYPES: dict[LabelType, str] = {  # as transformers calls them
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


@dataclass(frozen=True)
class Targets:
    """What a model predicts: one of several classes, any number of tags, or a number."""

    label_type: LabelType
    names: Sequence[str]  # of the model's outputs
    mean: float = 0.0  # of the numbers
    std: float = 1.0

    @classmethod
    def of(cls, label_type: LabelType, labels: Iterable[str | None]) -> "Targets":
        """`labels` are the samples' own. Classes keep the order in which they first occur, and tags are sorted."""
        given = [label for label in labels if label is not None]
        if label_type == "regression":
            numbers = np.array(list(map(float, given)) or [0.0])
            return cls(label_type, [VALUE], float(numbers.mean()), float(numbers.std()) or 1.0)
        if label_type == "multilabel":
            return cls(label_type, sorted({tag for label in set(given) for tag in json.loads(label)}))
        return cls(label_type, list(dict.fromkeys(given)))

    @cached_property
    def _numbers(self) -> dict[str | None, int]:
        return {name: number for number, name in enumerate(self.names)}

    def encode(self, labels: Iterable[str | None]) -> np.ndarray:
        """Return class numbers (samples,), flags (samples, tags) or numbers (samples, 1). The dtype tells which.

        A class that is not in `names` becomes `UNLABELLED`, and such a tag is left out.
        """
        labels = list(labels)
        if self.label_type == "regression":
            return np.array([self.mean if label is None else float(label) for label in labels]).reshape(-1, 1)
        number = self._numbers
        if self.label_type == "multiclass":
            return np.array([number.get(label, UNLABELLED) for label in labels], dtype=np.int64)
        flags = np.zeros((len(labels), len(self.names)), dtype=bool)
        for row, label in enumerate(labels):
            flags[row, [number[tag] for tag in json.loads(label or "[]") if tag in number]] = True
        return flags

    def unknown(self, label: str | None) -> list[str]:
        """The class or the tags in `label` that are not in `names`."""
        if label is None or self.label_type == "regression":
            return []
        return [
            name
            for name in (json.loads(label) if self.label_type == "multilabel" else [label])
            if name not in self._numbers
        ]


def label_type_of(encoded: np.ndarray) -> LabelType:
    """The type of the labels that `Targets.encode` turned into this array."""
    return "multiclass" if encoded.ndim == 1 else "multilabel" if encoded.dtype == bool else "regression"
