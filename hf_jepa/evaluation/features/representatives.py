"""Choosing the few samples that best stand for a whole set, by k-means on their features."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.rng import Purpose, generator

ROUNDS = 25
ROWS_AT_ONCE = 4096
CANDIDATES = 8  # for each first centre, of which the one that brings the samples nearest is taken


def representatives(features: Tensor, count: int, known: Tensor) -> list[int]:
    """The rows of `features` (samples, width) that are nearest to `count` centres, from the largest cluster down.

    `known` (samples, width) are further centres that never move, so the chosen rows cover what those leave out.
    """
    mean = features.mean(dim=0)
    points, fixed = F.normalize(features - mean), F.normalize(known - mean)
    to_fixed = nearest_similarity(points, fixed)
    centres = _first_centres(points, to_fixed, count)
    for _ in range(ROUNDS):
        similarity, cluster = (points @ centres.T).max(dim=1)
        is_free = similarity > to_fixed
        sizes = torch.bincount(cluster[is_free], minlength=count)
        moved = F.normalize(torch.zeros_like(centres).index_add_(0, cluster[is_free], points[is_free]))
        centres = moved.where(sizes[:, None] > 0, centres)

    chosen: list[int] = []
    for centre in centres[sizes.argsort(descending=True, stable=True)]:
        similarity = points @ centre
        similarity[chosen] = -torch.inf
        chosen.append(int(similarity.argmax()))
    return chosen


def nearest_similarity(points: Tensor, others: Tensor) -> Tensor:
    """The highest product of each of `points` (..., width) with one of the unit vectors `others`, or -1 if none."""
    best = torch.full_like(points[..., 0], -1.0)
    for start in range(0, len(others), ROWS_AT_ONCE):
        best = best.maximum((points @ others[start : start + ROWS_AT_ONCE].T).amax(dim=-1))
    return best


def _first_centres(points: Tensor, nearest: Tensor, count: int) -> Tensor:
    """Greedy k-means++. `nearest` is each point's similarity to the nearest centre so far."""
    random, rows = generator(0, Purpose.SUBSET), []
    for _ in range(count):
        distances = (1 - nearest).clamp(min=1e-9).double().numpy()
        candidates = random.choice(len(points), CANDIDATES, p=distances / distances.sum())
        with_each = (points[candidates] @ points.T).maximum(nearest)
        best = int(with_each.sum(dim=1).argmax())
        rows.append(int(candidates[best]))
        nearest = with_each[best]
    return points[rows]
