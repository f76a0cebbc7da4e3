"""Position tables for a square grid of patches in row-major order."""

import torch
from torch import Tensor
from torch.nn import functional as F


def sincos_table(side: int, width: int) -> Tensor:
    """I-JEPA's fixed table, (1, side * side, width): sin and cos of the column, then of the row."""
    frequencies = 10000.0 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    cells = torch.arange(side * side)
    column = (cells % side).unsqueeze(1) * frequencies
    row = (cells // side).unsqueeze(1) * frequencies
    return torch.cat([column.sin(), column.cos(), row.sin(), row.cos()], dim=1).float().unsqueeze(0)


def resize_table(table: Tensor, rows: int, columns: int) -> Tensor:
    """The table for another grid, interpolated as the stock `IJepaModel` does it."""
    side = round(table.shape[1] ** 0.5)
    if (rows, columns) == (side, side):
        return table
    grid = table.unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return F.interpolate(grid, size=(rows, columns), mode="bicubic").flatten(2).transpose(1, 2)
