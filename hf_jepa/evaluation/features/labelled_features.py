"""Labelled features that need not fit in memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ...data.rng import Purpose, generator
from ...data.settings import LabelType
from ...data.targets import label_type_of
from ...models.time_pooling import narrowed

CHUNK_ROWS = 2048
VALIDATION_SHARE = 0.2
FOLDS = 5
MAX_CROSS_VALIDATED = 1000  # samples; with more, a fifth of them is enough to score on


# From row numbers, in that order, to batches of tokens (batch, cells, width) with their row numbers.
# A video's tokens are (batch, crops, cells, width).
Tokens = Callable[[np.ndarray], Iterable[tuple[Tensor, np.ndarray]]]


class TokenSource(Protocol):
    """Gives the patch features of a set's images, which are too many to store beforehand."""

    @property
    def batch_size(self) -> int: ...

    def of_rows(self, rows: np.ndarray) -> Tokens:
        """Return a reader of the tokens of `rows`, which it numbers from 0."""


@dataclass(frozen=True)
class LabelledFeatures:
    """A selection of rows from an array of pooled features, with their labels."""

    features: np.ndarray  # (all rows, width), perhaps mapped from a file
    all_labels: np.ndarray  # from `Targets.encode`; -1 is a class that the training rows lack, and so always a miss
    all_groups: np.ndarray  # Rows with the same number are never on both sides of a fold.
    chosen: np.ndarray  # the indices of the selected rows
    device: torch.device
    token_source: TokenSource | None = None
    center: Tensor | None = None  # (width,), subtracted from each row as it is read

    @classmethod
    def of(
        cls,
        features: np.ndarray,
        labels: np.ndarray,
        device: torch.device | str = "cpu",
        token_source: TokenSource | None = None,
        groups: np.ndarray | None = None,
    ) -> "LabelledFeatures":
        rows = np.arange(len(labels))
        return cls(features, labels, rows if groups is None else groups, rows, torch.device(device), token_source)

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def labels(self) -> np.ndarray:
        return self.all_labels[self.chosen]

    @property
    def groups(self) -> np.ndarray:
        return self.all_groups[self.chosen]

    @property
    def label_type(self) -> LabelType:
        return label_type_of(self.all_labels)

    @property
    def outputs(self) -> int:
        """The number of classes or tags, or 1 for a regression."""
        return int(self.all_labels.max()) + 1 if self.all_labels.ndim == 1 else self.all_labels.shape[1]

    @property
    def strata(self) -> np.ndarray:
        """What shares are balanced over: each row's class, or the same number for all."""
        return self.labels if self.all_labels.ndim == 1 else np.zeros(len(self), dtype=np.int64)

    def folds(self) -> np.ndarray:
        """Give each row the number of its fold. Every fold gets its share of the groups of each class or rare tag."""
        strata = self.strata
        if self.label_type == "multilabel":
            strata = np.where(self.labels, self.labels.sum(axis=0), len(self) + 1).argmin(axis=1)
            strata[~self.labels.any(axis=1)] = -1
        first_rows, numbers = _groups_to_divide(self.groups)
        return np.argsort(_shuffled_by_class(strata[first_rows]))[numbers] % FOLDS

    def for_validation(self) -> np.ndarray:
        """A mask that holds out a fifth of the groups of each class. Classes of one or two groups give none."""
        first_rows, numbers = _groups_to_divide(self.groups)
        return stratified_mask(self.strata[first_rows], VALIDATION_SHARE, at_least=0)[numbers]

    def for_choosing(self) -> "Splits":
        """The rows to fit to and to score, when something is chosen by their labels. Few are cross-validated."""
        if 1 < len(self) <= MAX_CROSS_VALIDATED:
            return self, None
        held_out = self.for_validation()
        return self.take(~held_out), self.take(held_out) if held_out.any() else self

    def decided(self, outputs: np.ndarray) -> np.ndarray:
        """A probe's predictions from its `outputs` (samples, outputs): the best class, or else the outputs."""
        return outputs.argmax(1) if self.label_type == "multiclass" else outputs

    def take(self, rows: np.ndarray) -> "LabelledFeatures":
        return replace(self, chosen=self.chosen[rows])

    def columns(self, columns: slice, center: Tensor | None = None) -> "LabelledFeatures":
        return replace(self, features=self.features[:, columns], center=center)

    def in_time(self, time_pooling: str) -> "LabelledFeatures":
        """Turn the features of clips, which have the time pooling `both`, into those of `time_pooling`."""
        if time_pooling == "both":
            return self
        return replace(self, features=narrowed(torch.tensor(self.features), time_pooling).numpy())

    def mean(self) -> Tensor:
        return torch.stack([features.sum(dim=0) for features, _ in self.chunks()]).sum(dim=0) / len(self)

    def chunks(self, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        for start in range(0, len(self), size or CHUNK_ROWS):
            rows = self.chosen[start : start + (size or CHUNK_ROWS)]
            features = torch.as_tensor(self.features[rows], dtype=torch.float32, device=self.device)
            features = features if self.center is None else features - self.center
            yield features, label_tensor(self.all_labels[rows], self.device)


Splits = tuple[LabelledFeatures, LabelledFeatures | None]  # to fit to, and to score unless those are cross-validated


def each_split(splits: Splits, change: Callable[[LabelledFeatures], LabelledFeatures]) -> Splits:
    train, test = splits
    return change(train), None if test is None else change(test)


def label_tensor(labels: np.ndarray, device: torch.device) -> Tensor:
    dtype = {"b": torch.bool, "f": torch.float32}.get(labels.dtype.kind, torch.int64)
    return torch.as_tensor(labels, dtype=dtype, device=device)


def stratified_mask(labels: np.ndarray, amount: float, at_least: int = 1) -> np.ndarray:
    """Return a seeded mask that selects `amount` rows of each class, or that fraction if `amount` is below 1."""
    order = _shuffled_by_class(labels)
    mask = np.zeros(len(labels), dtype=bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        mask[members[: max(at_least, int(amount) if amount >= 1 else math.floor(amount * len(members) + 0.5))]] = True
    return mask


def _groups_to_divide(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each group, and each row's group. A lone group must be cut up."""
    _, first_rows, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return (first_rows, numbers) if len(first_rows) > 1 else (np.arange(len(groups)), np.arange(len(groups)))


def _shuffled_by_class(labels: np.ndarray) -> np.ndarray:
    """All rows, sorted by class, and in a seeded order within each."""
    order = generator(0, Purpose.SUBSET).permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]
