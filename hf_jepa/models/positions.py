"""Positions on a grid of patches in row-major order, or on a stack of such grids in time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Grid = tuple[int, int, int]  # time steps, rows, columns
ROTARY_BASE_2D = 100.0


def sincos_table(side: int, width: int) -> Tensor:
    """I-JEPA's fixed table, (1, side * side, width): sin and cos of the column, then of the row."""
    _, rows, columns = coordinates_of(torch.arange(side * side), (1, side, side)).unbind(-1)
    return torch.cat([_sincos(columns, width // 2), _sincos(rows, width // 2)], dim=1).unsqueeze(0)


def sincos_table_3d(grid: Grid, width: int) -> Tensor:
    """V-JEPA's fixed table, (1, cells, width): a third each for time, row and column, cut to fit."""
    axes = coordinates_of(torch.arange(math.prod(grid)), grid).unbind(-1)
    return torch.cat([_sincos(axis, 2 * math.ceil(width / 6)) for axis in axes], dim=1)[None, :, :width]


def resize_table(table: Tensor, rows: int, columns: int, antialias: bool = False) -> Tensor:
    """Interpolate a position table to another grid, as the stock image models do. A class token's row stays first."""
    side = math.isqrt(table.shape[1])
    if (rows, columns) == (side, side):
        return table
    grid = table[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, size=(rows, columns), mode="bicubic", antialias=antialias).flatten(2).transpose(1, 2)
    return torch.cat([table[:, : -side * side], resized], dim=1)


def resize_table_3d(table: Tensor, stored: Grid, wanted: Grid) -> Tensor:
    if stored == wanted:
        return table
    volume = table.transpose(1, 2).unflatten(2, stored)
    return F.interpolate(volume, size=wanted, mode="trilinear").flatten(2).transpose(1, 2)


def coordinates_of(cells: Tensor, grid: Grid) -> Tensor:
    """The time step, row and column of each of `cells`, as (..., 3)."""
    _, rows, columns = grid
    return torch.stack([cells // (rows * columns), cells // columns % rows, cells % columns], dim=-1)


class Rotation(NamedTuple):
    """Rotary positions: `x * cos + x[partners] * sin`, for each head's queries and keys."""

    cos: Tensor  # (batch or 1, 1, tokens, head width)
    sin: Tensor  # the same, negative for the first channel of each pair
    pairs_neighbours: bool  # or else channel j with j + head width / 2

    def apply(self, heads: Tensor) -> Tensor:
        if self.pairs_neighbours:
            partners = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        else:
            partners = heads.roll(heads.shape[-1] // 2, dims=-1)
        return (heads * self.cos + partners * self.sin).to(heads.dtype)


def rotation_3d(coordinates: Tensor, head_width: int, paired: bool) -> Rotation:
    """3D rotary positions for `coordinates` (batch, tokens, 3). Each axis rotates a third of a head's channels.

    Leftover channels are unchanged. V-JEPA 2's weights need `paired=False`, the tiled layout, in which the two
    channels of a pair get different angles.
    """
    frequencies = _frequencies(head_width // 3 // 2, coordinates.device)
    frequencies = frequencies.repeat_interleave(2) if paired else frequencies.repeat(2)
    angles = (coordinates.unsqueeze(-1) * frequencies).flatten(-2).unsqueeze(1)
    angles = F.pad(angles, (0, head_width - angles.shape[-1]))
    signs = torch.arange(head_width, device=angles.device) % 2 * 2 - 1
    return Rotation(angles.cos(), angles.sin() * signs, pairs_neighbours=True)


def rotation_2d(cells: Tensor, rows: int, columns: int, head_width: int) -> Rotation:
    """DINOv3's rotary positions for `cells` (batch or 1, tokens). A negative cell, for no patch, is not rotated."""
    centres = torch.stack([(cells // columns + 0.5) / rows, (cells % columns + 0.5) / columns], dim=-1)
    turns = (2 * centres - 1) * (cells >= 0).unsqueeze(-1)
    frequencies = ROTARY_BASE_2D ** -(torch.arange(head_width // 4, device=cells.device) / (head_width // 4))
    return _half_rotation((2 * math.pi * turns.unsqueeze(-1) * frequencies).flatten(-2).unsqueeze(1))


def rotation_in_time(steps: int, head_width: int, device: torch.device) -> Rotation:
    angles = torch.arange(steps, device=device).unsqueeze(1) * _frequencies(head_width // 2, device)
    return _half_rotation(angles[None, None])


def _half_rotation(angles: Tensor) -> Rotation:
    return Rotation(angles.cos().tile(2), torch.cat([-angles.sin(), angles.sin()], dim=-1), pairs_neighbours=False)


def _frequencies(count: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return 1 / 10000 ** (torch.arange(count, dtype=dtype, device=device) / count)


def _sincos(positions: Tensor, width: int) -> Tensor:
    angles = positions.unsqueeze(1) * _frequencies(width // 2, positions.device, torch.float64)
    return torch.cat([angles.sin(), angles.cos()], dim=1).float()
