"""The base class of probes."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ...common.errors import UsageError
from ...data.settings import LabelType
from ..features.labelled_features import FOLDS, LabelledFeatures
from . import PROBES


@dataclass(frozen=True)
class Probe(ABC):
    label_type: LabelType = "multiclass"

    is_pooled: ClassVar[bool] = True  # Otherwise it reads `token_source`, which a stream cannot give.
    takes_any_labels: ClassVar[bool] = False  # Otherwise it predicts only classes.
    ignores_centering: ClassVar[bool] = False  # whether a constant added to the features leaves its score the same
    cross_validation: ClassVar[str] = f"{FOLDS}-fold cross-validation"  # what `cross_predict` does, in words

    @abstractmethod
    def protocol(self) -> str:
        """Describe the probe's method, for the text beside its score."""

    @abstractmethod
    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        """Fit to `train` and return a class for each row of `test`, whose labels must not be looked at.

        For tags it returns scores (rows, tags), and for a regression numbers (rows, 1).
        """

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        """Predict each row by a fit that saw none of its group."""
        folds = rows.folds()
        parts = [self.predict(rows.take(folds != fold), rows.take(folds == fold)) for fold in np.unique(folds)]
        return np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]


def probes_named(names: Iterable[str], label_type: LabelType = "multiclass") -> dict[str, Probe]:
    probes = {name: pkgutil.resolve_name(f"{__package__}.{PROBES[name]}")(label_type) for name in names}
    if limited := [name for name, probe in probes.items() if label_type != "multiclass" and not probe.takes_any_labels]:
        raise UsageError(f"The {limited[0]} probe predicts only classes, and data.label_type is {label_type}.")
    return probes
