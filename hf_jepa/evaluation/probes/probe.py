"""The base class of probes."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..features.labelled_features import FOLDS, LabelledFeatures, stratified_folds
from . import PROBES


@dataclass(frozen=True)
class Probe(ABC):
    quick: bool = False  # Skip any hyperparameter search, because a run evaluates often.

    is_pooled: ClassVar[bool] = True  # Otherwise it reads `token_source`, which a stream cannot give.
    ignores_centering: ClassVar[bool] = False  # whether a constant added to the features leaves its score the same
    cross_validation: ClassVar[str] = f"{FOLDS}-fold cross-validation"  # what `cross_predict` does, in words

    @abstractmethod
    def protocol(self) -> str:
        """Describe the probe's method, for the text beside its score."""

    @abstractmethod
    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        """Fit to `train` and return a class for each row of `test`, whose labels must not be looked at."""

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        """Return a class for each row, from a fit that did not see that row."""
        folds, predictions = stratified_folds(rows.labels), np.zeros(len(rows), dtype=np.int64)
        for fold in np.unique(folds):
            predictions[folds == fold] = self.predict(rows.take(folds != fold), rows.take(folds == fold))
        return predictions


def probes_named(names: Iterable[str], quick: bool = False) -> dict[str, Probe]:
    return {name: pkgutil.resolve_name(f"{__package__}.{PROBES[name]}")(quick) for name in names}
