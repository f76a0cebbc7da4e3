"""The mask samplers for images, which choose the context and the targets.

But for the published one, their tensors have the same shape in every batch, on any grid from 2x2.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ...data.rng import Draws

Shape = tuple[int, int]  # rows, columns
FAILURES_PER_CONCESSION = 20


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


@dataclass(frozen=True)
class ScatteredMasks:
    """The context is a share of the patches, anywhere, and the targets are as many others."""

    side: int
    context_ratio: float

    @property
    def seen(self) -> int:
        return min(max(1, round(self.context_ratio * self.side**2)), self.side**2 // 2)

    def __call__(self, draws: Draws) -> Masks:
        cells = draws.uniform(1, self.side**2).argsort()
        return Masks(np.sort(cells[..., : self.seen]), np.sort(cells[..., self.seen : 2 * self.seen]))

    def describe(self) -> str:
        return f"{self.seen} of {self.side**2} patches predict as many others"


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


@dataclass(frozen=True)
class ReferenceMasks:
    """The multi-block masks that I-JEPA's published results were obtained with.

    Their quirks are kept on purpose: the last row and column are never used, and every index list is cut to
    the shortest of the device batch, which drops the bottom of the image and varies the tensors' shapes.
    """

    side: int
    blocks: int = 4
    scale: tuple[float, float] = (0.15, 0.2)
    aspect: tuple[float, float] = (0.75, 1.5)
    contexts: int = 1
    allow_overlap: bool = False
    context_scale: tuple[float, float] = (0.85, 1.0)
    min_keep: int = 10

    def __call__(self, draws: Draws) -> Masks:
        for_targets, for_context = draws.per_batch().random(2)
        target_shape = self._shape(for_targets, self.scale, self.aspect)
        context_shape = self._shape(for_context, self.context_scale, (1.0, 1.0))

        all_targets, all_contexts = [], []
        for random in draws.per_sample():
            targets = [self._place(target_shape, random) for _ in range(self.blocks)]
            avoid = [] if self.allow_overlap else targets
            all_targets.append([np.flatnonzero(target) for target in targets])
            all_contexts.append([self._context(context_shape, avoid, random) for _ in range(self.contexts)])
        shortest = min(len(context) for contexts in all_contexts for context in contexts)
        cut = [[context[:shortest] for context in contexts] for contexts in all_contexts]
        return Masks(np.array(cut), np.array(all_targets))

    def describe(self) -> str:
        return f"the reference sampler, {self.blocks} target blocks"

    def _shape(self, uniform: float, scale: tuple[float, float], aspect: tuple[float, float]) -> Shape:
        area = int(self.side**2 * (scale[0] + uniform * (scale[1] - scale[0])))
        ratio = aspect[0] + uniform * (aspect[1] - aspect[0])
        rows, columns = (min(max(1, round(math.sqrt(n))), self.side - 1) for n in (area * ratio, area / ratio))
        return rows, columns

    def _place(self, shape: Shape, random: np.random.Generator) -> np.ndarray:
        top, left = random.integers(self.side - shape[0]), random.integers(self.side - shape[1])
        block = np.zeros((self.side, self.side), dtype=bool)
        block[top : top + shape[0], left : left + shape[1]] = True
        return block

    def _context(self, shape: Shape, avoid: list[np.ndarray], random: np.random.Generator) -> np.ndarray:
        # A whole block is always enough. The original asks for more than `min_keep` cells, and can loop for ever.
        needed = min(self.min_keep + 1, math.prod(shape))
        for failures in itertools.count():
            block = self._place(shape, random)
            for target in avoid[: max(0, len(avoid) - failures // FAILURES_PER_CONCESSION)]:
                block &= ~target
            if block.sum() >= needed:
                break
        return np.flatnonzero(block)
