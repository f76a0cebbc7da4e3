"""Exact nearest neighbours by cosine similarity, and the probe in which they vote."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..features.labelled_features import LabelledFeatures
from .probe import Probe

NEIGHBOURS = 20
TEMPERATURE = 0.07
QUERIES_AT_ONCE = 2048


class KnnProbe(Probe):
    cross_validation = "leave-one-out"
    takes_any_labels = True

    def protocol(self) -> str:
        return f"cosine similarity, k up to {NEIGHBOURS}, votes weighted by exp(similarity / {TEMPERATURE})"

    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        return knn_predict(train, test)

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        return rows.decided(knn_votes(rows, None))


def knn_predict(bank: LabelledFeatures, queries: LabelledFeatures) -> np.ndarray:
    return bank.decided(knn_votes(bank, queries))


def knn_votes(bank: LabelledFeatures, queries: LabelledFeatures | None) -> np.ndarray:
    """The neighbours' votes (queries, outputs). With no `queries`, each row of `bank` is one, without its group.

    Memory depends on the chunk size, not on the size of the bank or queries.
    """
    if queries is None:
        features, _ = next(bank.chunks(len(bank)))
        unit = F.normalize(features, dim=1)
        groups = torch.as_tensor(bank.groups if np.ptp(bank.groups) else np.arange(len(bank)), device=bank.device)
        similarity, nearest = (unit @ unit.T).masked_fill(groups[:, None] == groups, -torch.inf).topk(_neighbours(bank))
        return _vote(similarity, nearest, bank)
    votes = []
    for chunk, _ in queries.chunks(QUERIES_AT_ONCE):
        similarity, nearest = nearest_rows(chunk, (features for features, _ in bank.chunks()), _neighbours(bank))
        votes.append(_vote(similarity, nearest, bank))
    return np.concatenate(votes)


def _neighbours(bank: LabelledFeatures) -> int:
    """At most half of a usual class. With more, the largest class would win, and a left-out row's own would lose."""
    return int(np.clip(len(bank) // (2 * max(2, len(np.unique(bank.strata)))), 1, NEIGHBOURS))


def _vote(similarity: Tensor, nearest: Tensor, bank: LabelledFeatures) -> np.ndarray:
    """Count votes from the `similarity` and the rows `nearest` (queries, neighbours) of each query's neighbours."""
    weights, labels = (similarity / TEMPERATURE).exp().cpu(), torch.from_numpy(bank.labels[nearest.cpu().numpy()])
    if bank.label_type == "multiclass":
        return weights.new_zeros(len(weights), bank.outputs).scatter_add_(1, labels.long(), weights).numpy()
    shares = weights.double() / weights.double().sum(dim=1, keepdim=True)
    # Shares add up to 1 only nearly. Counted from the nearest label, unanimous votes tie, so rounding cannot rank them.
    values = labels.double().numpy()
    return values[:, 0] + np.einsum("qn,qnt->qt", shares.numpy(), values - values[:, :1])


def knn_accuracy(bank: LabelledFeatures, queries: LabelledFeatures) -> float:
    return float((knn_predict(bank, queries) == queries.labels).mean())


def nearest_rows(queries: Tensor, chunks: Iterable[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """Search the rows of all `chunks`. Returns the similarities (queries, count), highest first, and their rows."""
    queries, start = F.normalize(queries, dim=1), 0
    best = queries.new_empty(len(queries), 0)
    best_rows = best.long()
    for chunk in chunks:
        similarity, rows = (queries @ F.normalize(chunk, dim=1).T).topk(min(count, len(chunk)))
        best, kept = torch.cat([best, similarity], 1).topk(min(count, start + len(chunk)))
        best_rows, start = torch.cat([best_rows, start + rows], 1).gather(1, kept), start + len(chunk)
    return best, best_rows
