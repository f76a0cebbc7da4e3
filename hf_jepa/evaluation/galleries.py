"""The pictures of an encoder in a run's report: masks, patch features, nearest neighbours and doubtful labels."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.formats import UnreadableImage
from ..data.loading import Sample
from ..data.reading import ImageReader
from ..data.rng import Draws
from ..data.table import Description, Item
from ..training.objective import Objective
from .evaluator import Evaluator, Measurement, Subject
from .features.eval_subset import EvalSubset
from .report.page import Gallery, Tile
from .report.pictures import masked_picture, pca_maps, to_picture

SHOWN_IMAGES = 10
NEIGHBOUR_ROWS, NEIGHBOURS = 5, 9


class Pictures(Evaluator):
    """Draws the report's galleries. It caches decoded images, because the report is redrawn often."""

    def __init__(self, subset: EvalSubset, objective: Objective) -> None:
        self.subset, self.objective = subset, objective
        self._masked: list[Tile] | None = None
        self._has_targets = False  # whether any patch in those tiles is predicted
        self._views: dict[int, Tensor | None] = {}  # by the identity of an item, which the subset keeps alive

    def measure(self, subject: Subject) -> Measurement:
        return Measurement({}, partial(self._draw, subject, self.subset.features(subject)))

    def _draw(self, subject: Subject, features: Tensor) -> list[Gallery]:
        shown = [item for item in self.subset.items[:SHOWN_IMAGES] if self._view(item) is not None]
        if not shown:
            return []
        grids = subject.encode(torch.stack([view for view in map(self._view, shown) if view is not None]), "dense")
        components = pca_maps(grids[:, 0] if grids.ndim == 5 else grids)  # A clip is shown by its first frame.
        galleries = [
            Gallery(
                "Patch features",
                "Their three main components as colours. "
                "The same pattern in every image means that position dominates.",
                [[self._tile(item) for item in shown], [Tile(picture) for picture in components]],
            ),
            Gallery(
                "Nearest neighbours",
                "The first image of each row, then those with the most similar features.",
                self._neighbours(features),
            ),
        ]
        if masked := self._masked_tiles(shown):
            task = " and predicts the orange ones" if self._has_targets else ""
            explanation = f"The encoder sees the clear patches{task}. Any dimmed ones are not used."
            galleries.insert(0, Gallery("Masks on training crops", explanation, [masked]))
        return galleries

    def _view(self, item: Item) -> Tensor | None:
        if id(item) not in self._views:
            self._views[id(item)] = None
            with suppress(UnreadableImage):
                self._views[id(item)] = self.subset.reader.read_view(item)
        return self._views[id(item)]

    def _tile(self, item: Item) -> Tile:
        view = self._view(item)
        caption = next(iter(item.captions), item.label or "")
        return Tile(to_picture(torch.zeros(3, 1, 1) if view is None else view), caption, item.name)

    def _masked_tiles(self, items: list[Item]) -> list[Tile]:
        objective, read = self.objective, self.subset.reader.read
        has_masks = type(objective).masked_views is not Objective.masked_views
        if has_masks and self._masked is None:
            with suppress(UnreadableImage):
                captioned = [item if item.captions else item._replace(description=Description(("",))) for item in items]
                batch = objective.batch_builder()(
                    [Sample.of(item, read(item)) for item in captioned], Draws(0, 0, len(items))
                )
                views = objective.masked_views(batch)
                self._masked = [Tile(masked_picture(*parts)) for parts in views]
                self._has_targets = any(predicted.any() for _, _, predicted in views)
        return self._masked or []

    def _neighbours(self, features: Tensor) -> list[list[Tile]]:
        items, unit = self.subset.items, F.normalize(features, dim=1)
        rows = []
        for query in range(max(0, len(items) - NEIGHBOUR_ROWS), len(items)):
            nearest = (unit @ unit[query]).topk(min(NEIGHBOURS + 1, len(items))).indices.tolist()
            others = [row for row in nearest if row != query][:NEIGHBOURS]
            rows.append([self._tile(items[row]) for row in (query, *others)])
        return rows


def doubtful_labels(
    items: Sequence[Item], labels: np.ndarray, votes: np.ndarray, names: Sequence[str], reader: ImageReader
) -> list[Gallery]:
    """Show the misses whose own class got the smallest share of their neighbours' `votes` (items, classes)."""
    predicted, shares = votes.argmax(1), votes[np.arange(len(labels)), labels] / votes.sum(axis=1).clip(min=1e-30)
    tiles = []
    misses = np.flatnonzero((predicted != labels) & (labels >= 0))
    for row in misses[np.argsort(shares[misses], kind="stable")][:SHOWN_IMAGES]:
        with suppress(UnreadableImage):
            caption = f"{items[row].label}, or {names[predicted[row]]}?"
            tiles.append(Tile(to_picture(reader.read_view(items[row])), caption, items[row].name))
    explanation = "Each has its label, and then that of its neighbours. `hf-jepa eval --out FILE.csv` ranks all labels."
    return [Gallery("Doubtful labels", explanation, [tiles])] if tiles else []
