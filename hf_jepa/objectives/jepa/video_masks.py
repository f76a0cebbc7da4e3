"""Mask samplers that apply only to video, whose tokens are a grid of tubelets."""

from dataclasses import dataclass

import numpy as np

from ...data.rng import Draws
from ...models.positions import Grid
from .grown_blocks import BlockGroup, through_time
from .masks import Masks, MaskSampler

MAX_REDRAWS = 20


@dataclass(frozen=True)
class ReferenceBlocks:
    """V-JEPA's published sampler. It truncates index lists to the device batch's shortest, which drops late frames."""

    group: BlockGroup
    max_temporal_keep: float = 1.0
    max_keep: int | None = None
    full_complement: bool = False

    def __call__(self, draws: Draws) -> Masks:
        size = self.group.block_size(draws.per_batch().random(3))
        hidden = [self.hidden_cells(size, random) for random in draws.per_sample()]
        contexts = _cut([np.flatnonzero(~each)[: self.max_keep] for each in hidden])
        if self.full_complement:
            targets = np.stack([np.setdiff1d(np.arange(hidden[0].size), context) for context in contexts])
        else:
            targets = _cut([np.flatnonzero(each) for each in hidden])
        return Masks(contexts[:, None], targets[:, None])

    def hidden_cells(self, size: np.ndarray, random: np.random.Generator) -> np.ndarray:
        grid = self.group.grid
        for _ in range(MAX_REDRAWS):
            hidden = np.zeros(grid, dtype=bool)
            for corner in random.integers(np.array(grid) - size + 1, size=(self.group.blocks, 3)):
                hidden[tuple(map(slice, corner, corner + size))] = True
            hidden[max(1, int(grid[0] * self.max_temporal_keep)) :] = True
            if not hidden.all():
                return hidden
        # On a small grid the blocks may always cover everything, where the original would draw for ever.
        hidden[0, random.integers(grid[1]), random.integers(grid[2])] = False
        return hidden

    def describe(self) -> str:
        return f"{self.group.blocks} blocks by the reference sampler"


@dataclass(frozen=True)
class InEveryFrame:
    grid: Grid
    in_one_frame: MaskSampler

    def __call__(self, draws: Draws) -> Masks:
        return through_time(self.in_one_frame(draws), self.grid)

    def describe(self) -> str:
        return f"in every frame, {self.in_one_frame.describe()}"


def _cut(lists: list[np.ndarray]) -> np.ndarray:
    shortest = min(map(len, lists))
    return np.stack([cells[:shortest] for cells in lists])
