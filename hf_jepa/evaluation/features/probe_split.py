"""Which samples a probe is fitted to, and which it is scored on. A run, `eval` and `predict` all divide them here."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from accelerate import PartialState

from ...data.groups import scored_groups, without_leaks
from ...data.settings import DataSettings, LabelType
from ...data.table import UNLABELLED, SampleTable
from ...data.targets import Targets
from .labelled_features import LabelledFeatures, Splits, TokenSource


@dataclass(frozen=True, eq=False)
class ProbeSplit:
    """Its rows are the training samples, followed by any test samples. No group is both fitted to and scored."""

    label_type: LabelType
    labels: list[str | None]
    groups: np.ndarray
    fitted: np.ndarray
    scored: np.ndarray
    is_cross_validated: bool = True  # Every row is then fitted to and scored, each time without its own group.
    leaks: int = 0  # test samples that share a group with a training sample
    about_groups: tuple[str, ...] = ()  # warnings

    @classmethod
    def of(
        cls, train: SampleTable, test: SampleTable | None, thumbnails: np.ndarray, settings: DataSettings
    ) -> "ProbeSplit":
        """Find the groups, and leave out the test samples that leak. With no `test`, it is cross-validated."""
        parts = [train] if test is None else [train, test]
        groups, warnings = scored_groups(parts, thumbnails, settings)
        labels, fitted = [label for part in parts for label in part.all_labels()], np.arange(len(train))
        if test is None:
            return cls(settings.label_type, labels, groups, fitted, fitted, about_groups=tuple(warnings))
        train_groups, test_groups = np.split(groups, [len(train)])
        kept, about_leaks = without_leaks(train_groups, test_groups, test, settings)
        leaks = int(np.isin(test_groups, train_groups).sum())
        return cls(
            settings.label_type, labels, groups, fitted, len(train) + kept, False, leaks, (*warnings, *about_leaks)
        )

    def divided(self, fitted: np.ndarray, scored: np.ndarray) -> "ProbeSplit":
        """Hold out the rows `scored`, in place of cross-validating."""
        return replace(self, fitted=fitted, scored=scored, is_cross_validated=False)

    @cached_property
    def targets(self) -> Targets:
        fitted = sorted(filter(None, (self.labels[row] for row in self.fitted)))
        return Targets.of(self.label_type, fitted if self.label_type == "multiclass" else self.labels)

    @property
    def scored_labels(self) -> list[str | None]:
        return [self.labels[row] for row in self.scored]

    @property
    def scored_groups(self) -> np.ndarray:
        return self.groups[self.scored]

    @property
    def group_count(self) -> int:
        """The number of groups that are scored."""
        return len(np.unique(self.scored_groups))

    def groups_by_class(self) -> list[int]:
        """The number of scored groups in each class."""
        pairs = set(zip(self.scored_labels, self.scored_groups, strict=True))
        return list(Counter(label for label, _ in pairs).values())

    @property
    def unknown(self) -> int:
        """The number of scored samples whose class has none that is fitted to."""
        if self.label_type != "multiclass" or not self.targets.names:
            return 0
        return int((self.targets.encode(self.scored_labels) == UNLABELLED).sum())

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.about_groups)
        if self.is_cross_validated and self.label_type == "multiclass" and (lone := self.groups_by_class().count(1)):
            warnings.append(f"{lone:,} classes have only one sample or group, and so always count as misses.")
        if self.unknown:
            warnings.append(f"{self.unknown:,} test images are of classes with no training image, and count as misses.")
        return warnings

    def train_and_test(self, features: np.ndarray, token_source: TokenSource | None = None) -> Splits:
        """Divide the `features` of all rows."""
        labels = self.targets.encode(self.labels)
        rows = LabelledFeatures.of(features, labels, PartialState().device, token_source, self.groups)
        return rows.take(self.fitted), None if self.is_cross_validated else rows.take(self.scored)
