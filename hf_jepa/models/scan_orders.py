"""The orders in which a state-space layer walks over a grid. A clip is walked frame by frame."""

import torch
from torch import Tensor

from .positions import Grid, coordinates_of


def scan_ranks(cells: Tensor, grid: Grid, order: str) -> Tensor:
    """Sort keys that put row-major `cells` into the scan order `order`. The keys may have gaps."""
    if order == "raster":
        return cells
    times, rows, columns = coordinates_of(cells, grid).unbind(-1)
    if order == "zigzag":
        return cells + rows % 2 * (grid[2] - 1 - 2 * columns)
    return _hilbert_ranks(times, rows, columns, max(grid[1:]))


def _hilbert_ranks(ranks: Tensor, rows: Tensor, columns: Tensor, side: int) -> Tensor:
    """Ranks along the Hilbert curve of the enclosing power-of-two square. Each halving adds a base-4 digit."""
    half = 1
    while 2 * half < side:
        half *= 2
    while half:
        is_low, is_right = rows >= half, columns >= half
        ranks = 4 * ranks + 2 * is_right + (is_low ^ is_right)  # top left, bottom left, bottom right, top right
        rows, columns = rows % half, columns % half
        # The curve is mirrored in the top quarters, along one diagonal or the other.
        mirrored = [torch.where(is_right, half - 1 - axis, axis) for axis in (columns, rows)]
        rows, columns = rows.where(is_low, mirrored[0]), columns.where(is_low, mirrored[1])
        half //= 2
    return ranks
