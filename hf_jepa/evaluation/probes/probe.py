"""The base class of probes."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from ..features.labelled_features import LabelledFeatures
from . import PROBES


@dataclass(frozen=True)
class Probe(ABC):
    quick: bool = False  # Skip any hyperparameter search, because a run evaluates often.

    is_pooled: ClassVar[bool] = True  # Otherwise it reads `token_source`, which a stream cannot give.

    @abstractmethod
    def protocol(self) -> str:
        """Describe the probe's method, for the text beside its score."""

    @abstractmethod
    def accuracy(self, train: LabelledFeatures, test: LabelledFeatures) -> float:
        """Fit to `train` and return the accuracy on `test`, which must not be used to choose hyperparameters."""


def probes_named(names: Iterable[str], quick: bool = False) -> dict[str, Probe]:
    return {name: pkgutil.resolve_name(f"{__package__}.{PROBES[name]}")(quick) for name in names}
