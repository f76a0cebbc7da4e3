"""Weighted nearest-neighbour classification."""

import torch
from torch import Tensor
from torch.nn import functional as F

NEIGHBOURS = 20
TEMPERATURE = 0.07
QUERIES_AT_ONCE = 256


def knn_predict(bank: Tensor, bank_labels: Tensor, queries: Tensor) -> Tensor:
    """The label of each query, by a vote of its 20 nearest rows of `bank` with weights exp(cosine / 0.07)."""
    bank = F.normalize(bank.float(), dim=1)
    classes = int(bank_labels.max()) + 1
    predictions = []
    for chunk in queries.split(QUERIES_AT_ONCE):
        similarity, nearest = (F.normalize(chunk.float(), dim=1) @ bank.T).topk(min(NEIGHBOURS, len(bank)))
        votes = similarity.new_zeros(len(chunk), classes)
        predictions.append(votes.scatter_add_(1, bank_labels[nearest], (similarity / TEMPERATURE).exp()).argmax(1))
    return torch.cat(predictions)


def knn_accuracy(bank: Tensor, bank_labels: Tensor, queries: Tensor, query_labels: Tensor) -> float:
    return int((knn_predict(bank, bank_labels, queries) == query_labels).sum()) / len(queries)
