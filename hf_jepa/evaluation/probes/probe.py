"""What every probe can do."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from ..features.labelled_features import LabelledFeatures
from . import PROBES


@dataclass(frozen=True)
class Probe(ABC):
    quick: bool = False  # A run scores often, and so skips any search for the best settings.

    is_pooled: ClassVar[bool] = True  # Otherwise it reads `token_source`, which a stream cannot give.

    @abstractmethod
    def protocol(self) -> str:
        """The method in words, as it is stated beside the score."""

    @abstractmethod
    def accuracy(self, train: LabelledFeatures, test: LabelledFeatures) -> float:
        """Fit to `train`, and score on `test`, which must choose nothing."""


def probes_named(names: Iterable[str], quick: bool = False) -> dict[str, Probe]:
    return {name: pkgutil.resolve_name(f"{__package__}.{PROBES[name]}")(quick) for name in names}
