"""The default masks of images and clips: a union of blocks, of the same size in every sample."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...data.rng import Draws
from ...models.positions import Grid
from .masks import Masks


@dataclass(frozen=True)
class BlockGroup:
    """Blocks of one size, whose union is the target."""

    grid: Grid
    blocks: int
    scale: tuple[float, float]  # share of a frame
    duration: tuple[float, float]  # share of the time steps
    aspect: tuple[float, float]

    def block_size(self, uniform: np.ndarray) -> np.ndarray:
        """A block's time steps, rows and columns (..., 3), from three random numbers in [0, 1)."""
        low, high = np.array([self.duration, self.scale, self.aspect]).T
        duration, scale, aspect = np.moveaxis(low + (high - low) * uniform, -1, 0)
        area = np.floor(self.grid[1] * self.grid[2] * scale)
        size = [np.floor(self.grid[0] * duration), np.sqrt(area * aspect).round(), np.sqrt(area / aspect).round()]
        return np.stack(size, axis=-1).clip(1, self.grid).astype(np.int64)

    def expected_share(self) -> float:
        """The expected fraction of the grid that the union of the blocks covers."""
        sizes = self.block_size(np.array(list(itertools.product((np.arange(8) + 0.5) / 8, repeat=3))))
        shares = []
        for size, count in zip(*np.unique(sizes, axis=0, return_counts=True), strict=True):
            # The chance that one block covers a cell is a product over the axes.
            time, row, column = (
                np.convolve(np.ones(side - length + 1), np.ones(length)) / (side - length + 1)
                for side, length in zip(self.grid, size, strict=True)
            )
            by_one = np.einsum("t,r,c->trc", time, row, column)
            shares.append(count * (1 - (1 - by_one) ** self.blocks).mean())
        return sum(shares) / len(sizes)


@dataclass(frozen=True)
class GrownBlocks:
    """The published multi-block masks, with blocks grown or shrunk together to cover exactly their expected area.

    So no list of tokens has to be truncated, and a clip's masks do not depend on the rest of its batch.
    """

    group: BlockGroup
    context_ratio: float = 1.0  # The largest fraction of the grid in the context. Any excess is dropped at random.

    @cached_property
    def _grid(self) -> Grid:
        """The grid to sample on: a single frame if the blocks last the whole clip, so that they stay exact tubes."""
        steps, rows, columns = self.group.grid
        return 1 if self.group.duration[0] == 1 else steps, rows, columns

    @cached_property
    def _hidden(self) -> int:
        cells = math.prod(self._grid)
        return min(max(1, round(self.group.expected_share() * cells)), cells - 1)

    @cached_property
    def _seen(self) -> int:
        cells = math.prod(self._grid)
        return min(max(1, round(self.context_ratio * cells)), cells - self._hidden)

    def __call__(self, draws: Draws) -> Masks:
        grid = np.array(self._grid)
        size = np.minimum(self.group.block_size(draws.uniform(1, 3)), grid)  # (batch, 1, 3)
        centre = np.floor(draws.uniform(self.group.blocks, 3) * (grid - size + 1)) + (size - 1) / 2
        # The distance of each cell from each block's centre, in block sizes: (batch, blocks, *grid)
        time, row, column = (
            np.abs(np.arange(grid[axis]) - centre[..., axis, None]) / size[..., axis, None] for axis in range(3)
        )
        distance = np.maximum(time[..., None, None], np.maximum(row[..., None], column[..., None, :])[:, :, None])
        nearest = distance.min(axis=1).reshape(draws.size, 1, -1)
        cells = (nearest + 1e-6 * draws.uniform(1, nearest.shape[-1])).argsort()
        hidden, seen = cells[..., : self._hidden], cells[..., self._hidden :]
        if self._seen < seen.shape[-1]:
            seen = np.take_along_axis(seen, draws.uniform(*seen.shape[1:]).argsort()[..., : self._seen], axis=-1)
        masks = Masks(np.sort(seen), np.sort(hidden))
        return through_time(masks, self.group.grid) if self._grid[0] == 1 else masks

    def describe(self) -> str:
        cells = math.prod(self._grid)
        context = f", and {self._seen / cells:.0%} is seen" if self._seen + self._hidden < cells else ""
        return f"{self.group.blocks} blocks hide {self._hidden / cells:.0%}{context}"


def through_time(masks: Masks, grid: Grid) -> Masks:
    starts = np.arange(grid[0])[:, None] * grid[1] * grid[2]
    return Masks(*((cells[:, :, None] + starts).reshape(*cells.shape[:2], -1) for cells in masks))
