"""The multi-block masks that I-JEPA's published results were obtained with.

Their quirks are kept on purpose: the last row and column are never used, and every index list is cut to
the shortest of the device batch, which drops the bottom of the image and varies the tensors' shapes.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from ...data.rng import Draws
from .masks import Masks, Shape

FAILURES_PER_CONCESSION = 20


@dataclass(frozen=True)
class ReferenceMasks:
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
