"""Exact nearest neighbours by cosine similarity, among more rows than fit in memory."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F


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
