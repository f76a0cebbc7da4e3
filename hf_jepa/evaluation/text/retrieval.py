"""Recall at k, and mAP and nDCG as EPIC-KITCHENS-100's multi-instance retrieval defines them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.table import Description
from ..metrics import Z_95

RECALLS = (1, 5, 10)
DIRECTIONS = ("to_text", "from_text")  # The queries are samples, or sentences.
VALUES_AT_ONCE = 2**22


def average_precision(ranked: Tensor) -> Tensor:
    """Compute each query's average precision from relevances (queries, candidates) in ranked order.

    It is NaN for a query with no exact match. Unlike the textbook definition, precision counts partial relevance too.
    """
    is_hit = ranked == 1
    precision = ranked.cumsum(dim=1) / torch.arange(1, ranked.shape[1] + 1)
    return (precision * is_hit).sum(dim=1) / is_hit.sum(dim=1)


def normalized_dcg(ranked: Tensor) -> Tensor:
    """Compute each query's nDCG over as many ranks as it has relevant candidates. It is NaN if there are none."""
    ranks = torch.arange(1, ranked.shape[1] + 1, dtype=ranked.dtype)
    weights = (ranks <= (ranked > 0).sum(dim=1, keepdim=True)) / (ranks + 1).log2()
    return (ranked * weights).sum(dim=1) / (ranked.sort(dim=1, descending=True).values * weights).sum(dim=1)


def retrieval_scores(similarity: Tensor, relevance: Tensor, is_own: Tensor) -> dict[str, float]:
    """Compute mAP, nDCG and recall in both directions.

    All arguments are (samples, sentences). `is_own` marks a sample's captions, one of which recall must find.
    """
    scores: dict[str, float] = {}
    variances = []
    matrices = (similarity, relevance, is_own)
    for direction, oriented in zip(DIRECTIONS, (matrices, [matrix.T for matrix in matrices]), strict=True):
        rows = max(1, VALUES_AT_ONCE // oriented[0].shape[1])
        parts = [_each_query(*part) for part in zip(*(matrix.split(rows) for matrix in oriented), strict=True)]
        by_query = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        counted = {name: values[~values.isnan()] for name, values in by_query.items()}
        scores |= {f"{name}_{direction}": float(values.mean()) for name, values in counted.items() if len(values)}
        scores[f"skipped_queries_{direction}"] = len(by_query["map"]) - len(counted["map"])
        variances.append(_variance_of_the_mean(counted["map"]))
    for name in ("map", "ndcg"):
        if all(f"{name}_{direction}" in scores for direction in DIRECTIONS):
            scores[name] = sum(scores[f"{name}_{direction}"] for direction in DIRECTIONS) / 2
    # The two directions err alike, so their errors are averaged, and not added as independent ones.
    return scores | {"map_margin": Z_95 * sum(map(math.sqrt, variances)) / 2}


def average_precision_bytes(similarity: Tensor, relevance: Tensor) -> np.ndarray:
    """Each sample's average precision over the sentences, from 0 to 255, for a paired test."""
    rows = max(1, VALUES_AT_ONCE // similarity.shape[1])
    precisions = [
        average_precision(relevant.gather(1, similar.argsort(dim=1, descending=True, stable=True)))
        for similar, relevant in zip(similarity.split(rows), relevance.split(rows), strict=True)
    ]
    return (255 * torch.cat(precisions).nan_to_num(0)).round().byte().numpy()


def _variance_of_the_mean(values: Tensor) -> float:
    """Estimate the variance of the mean, with Agresti-Coull pseudo-counts so that a few values do not look certain."""
    squares = float((values - values.mean()).square().sum())
    return (squares + Z_95**2 / 4) / (len(values) + Z_95**2) / max(1, len(values))


def _each_query(similarity: Tensor, relevance: Tensor, is_own: Tensor) -> dict[str, Tensor]:
    order = similarity.argsort(dim=1, descending=True, stable=True)
    ranked, own = relevance.gather(1, order).double(), is_own.gather(1, order)
    recalls = {f"recall_at_{k}": own[:, :k].any(dim=1).double() / own.any(dim=1) for k in RECALLS}
    return {"map": average_precision(ranked), "ndcg": normalized_dcg(ranked), **recalls}


def class_relevance(samples: Sequence[Description], sentences: Sequence[Description]) -> Tensor:
    """Compute relevances (samples, sentences): the mean of the verb match and the intersection over union of nouns.

    If the data has only verbs or only nouns, that part alone counts.
    """
    both = [*samples, *sentences]
    halves = []
    for sets in ([frozenset(filter(None, [each.verb])) for each in both], [each.nouns for each in both]):
        if number := {name: column for column, name in enumerate(frozenset().union(*sets))}:
            members = np.zeros((len(sets), len(number)), dtype=np.float32)
            for row, names in enumerate(sets):
                members[row, [number[name] for name in names]] = 1
            rows, columns = torch.from_numpy(members).split([len(samples), len(sentences)])
            shared = rows @ columns.T
            halves.append(shared / (rows.sum(dim=1, keepdim=True) + columns.sum(dim=1) - shared).clamp(min=1))
    return torch.stack(halves).mean(dim=0) if halves else torch.zeros(len(samples), len(sentences))
