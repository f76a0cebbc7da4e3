"""Mask samplers whose tensors have the same shape in every batch, on any grid from 2x2."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ...data.rng import Draws

Shape = tuple[int, int]  # rows, columns


class Masks(NamedTuple):
    """The context and target patches of a batch, as sorted row-major indices into the patch grid."""

    context: np.ndarray  # (batch, contexts, cells)
    targets: np.ndarray  # (batch, blocks, cells)


class MaskSampler(Protocol):
    def __call__(self, draws: Draws) -> Masks: ...

    def describe(self) -> str: ...


@dataclass(frozen=True)
class RandomMasks:
    """Hides a share of the patches, anywhere and at any time, and predicts them all at once."""

    side: int
    ratio: float
    time_steps: int = 1

    @property
    def cells(self) -> int:
        return self.time_steps * self.side**2

    @property
    def hidden(self) -> int:
        return min(max(1, round(self.ratio * self.cells)), self.cells - 1)

    def __call__(self, draws: Draws) -> Masks:
        cells = draws.uniform(1, self.cells).argsort()
        return Masks(np.sort(cells[..., self.hidden :]), np.sort(cells[..., : self.hidden]))

    def describe(self) -> str:
        return f"{self.hidden} of {self.cells} patches hidden at random"


class RectangleMasks:
    """Rectangular targets of one area. The context is a random subset of the cells that they leave.

    The context's size is what would be left if no two targets overlapped, so it never varies.
    """

    def __init__(
        self,
        side: int,
        blocks: int = 4,
        scale: tuple[float, float] = (0.15, 0.2),
        aspect: tuple[float, float] = (0.75, 1.5),
        contexts: int = 1,
        allow_overlap: bool = False,
    ) -> None:
        self.side = side
        self.blocks = min(blocks, side**2 - 1)
        self.contexts = contexts
        self.allow_overlap = allow_overlap
        self.shapes = _block_shapes(side, self.blocks, scale, aspect)
        self.area = math.prod(self.shapes[0])
        self.context_size = side**2 - self.blocks * self.area
        # (shapes, area): the cells of each shape when it stands in the top left corner
        self._offsets = np.stack([np.arange(side**2).reshape(side, side)[:h, :w].ravel() for h, w in self.shapes])

    def __call__(self, draws: Draws) -> Masks:
        uniform = draws.uniform(self.blocks, 3)
        shape = (uniform[..., 0] * len(self.shapes)).astype(np.int64)
        corner = (uniform[..., 1:] * (self.side - np.array(self.shapes)[shape] + 1)).astype(np.int64)
        targets = corner[..., :1] * self.side + corner[..., 1:] + self._offsets[shape]

        priority = draws.uniform(self.contexts, self.side**2)
        if not self.allow_overlap:
            np.put_along_axis(priority, targets.reshape(draws.size, 1, -1), np.inf, axis=-1)
        return Masks(np.sort(priority.argsort()[..., : self.context_size]), targets)

    def describe(self) -> str:
        shapes = " or ".join(f"{rows}x{columns}" for rows, columns in self.shapes)
        return f"{self.blocks} target blocks of {shapes} patches, a context of {self.context_size}"


def _block_shapes(side: int, blocks: int, scale: tuple[float, float], aspect: tuple[float, float]) -> list[Shape]:
    """Block shapes of equal area that leave room for a context: within `scale` and `aspect`, or else the nearest."""
    cells = side**2
    possible = [(h, w) for h in range(1, side + 1) for w in range(1, side + 1) if blocks * h * w < cells]

    def misfit(shape: Shape) -> float:
        return _log_distance(math.prod(shape) / cells, scale) + _log_distance(shape[0] / shape[1], aspect)

    by_area: dict[int, list[Shape]] = {}
    for shape in possible:
        if misfit(shape) < 1e-9:
            by_area.setdefault(math.prod(shape), []).append(shape)
    if not by_area:
        nearest = min(possible, key=misfit)
        return sorted({nearest, (nearest[1], nearest[0])})
    middle = cells * sum(scale) / 2
    return by_area[min(by_area, key=lambda area: (-len(by_area[area]), abs(area - middle), area))]


def _log_distance(value: float, bounds: tuple[float, float]) -> float:
    return max(0.0, math.log(bounds[0] / value), math.log(value / bounds[1]))
