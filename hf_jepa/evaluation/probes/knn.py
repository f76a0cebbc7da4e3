"""Weighted nearest-neighbour classification."""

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

    def protocol(self) -> str:
        return f"cosine similarity, k = {NEIGHBOURS}, votes weighted by exp(similarity / {TEMPERATURE})"

    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        return knn_predict(train, test).numpy()

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        features, labels = next(rows.chunks(len(rows)))
        unit = F.normalize(features, dim=1)
        similarity, nearest = (unit @ unit.T).fill_diagonal_(-torch.inf).topk(min(NEIGHBOURS, len(rows) - 1))
        return _vote(similarity, labels[nearest], rows.classes).numpy()


def knn_predict(bank: LabelledFeatures, queries: LabelledFeatures) -> Tensor:
    """Predict the class of each query. Memory depends on the chunk size, not on the size of the bank or queries."""
    predictions = []
    for chunk, _ in queries.chunks(QUERIES_AT_ONCE):
        chunk = F.normalize(chunk, dim=1)
        best = chunk.new_empty(len(chunk), 0)
        best_labels = best.long()
        for features, labels in bank.chunks():
            similarity, nearest = (chunk @ F.normalize(features, dim=1).T).topk(min(NEIGHBOURS, len(features)))
            joined, joined_labels = torch.cat([best, similarity], 1), torch.cat([best_labels, labels[nearest]], 1)
            best, kept = joined.topk(min(NEIGHBOURS, joined.shape[1]))
            best_labels = joined_labels.gather(1, kept)
        predictions.append(_vote(best, best_labels, bank.classes))
    return torch.cat(predictions)


def _vote(similarity: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Choose each query's class from the `similarity` and `labels` (queries, neighbours) of its neighbours."""
    votes = similarity.new_zeros(len(similarity), classes).scatter_add_(1, labels, (similarity / TEMPERATURE).exp())
    return votes.argmax(dim=1).cpu()


def knn_accuracy(bank: LabelledFeatures, queries: LabelledFeatures) -> float:
    return queries.accuracy(knn_predict(bank, queries))
