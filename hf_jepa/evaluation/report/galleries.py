"""The pictures in a run's report."""

from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional as F

from ...data.formats import UnreadableImage
from ...data.image_set import Item
from ...data.loading import Sample
from ...data.reading import ImageReader
from ...data.rng import Draws
from ...training.objective import Objective
from ..monitor import Encode
from .page import Gallery, Tile
from .pictures import masked_picture, pca_maps, to_picture

SHOWN_IMAGES = 10
NEIGHBOUR_ROWS, NEIGHBOURS = 5, 9


def draw_galleries(
    items: list[Item], features: Tensor, views: "Views", encode: Encode, objective: Objective, grid_size: int
) -> list[Gallery]:
    """`features` has a row for each of `items`. A clip is shown by its first frame."""
    shown = [item for item in items[:SHOWN_IMAGES] if views.of(item) is not None]
    if not shown:
        return []
    tokens = encode(torch.stack([view for item in shown if (view := views.of(item)) is not None])).float()
    first_frames = tokens.unflatten(1, (-1, grid_size, grid_size))[:, 0]
    components = [Tile(picture) for picture in pca_maps(first_frames)]
    galleries = [
        Gallery(
            "Patch features",
            "Their three main components as colours. The same pattern in every image means that position dominates.",
            [[views.tile(item) for item in shown], components],
        ),
        Gallery(
            "Nearest neighbours",
            "The first image of each row, then those with the most similar features.",
            _neighbours(items, features, views),
        ),
    ]
    if masked := views.masked(shown, objective):
        explanation = "The encoder sees the clear patches and predicts any orange ones. Dimmed ones are not used."
        galleries.insert(0, Gallery("Masks on training crops", explanation, [masked]))
    return galleries


class Views:
    """Keeps what it has decoded, because a report is drawn many times and photographs are slow to read."""

    def __init__(self, reader: ImageReader) -> None:
        self.reader = reader
        self._masked: list[Tile] | None = None
        self._views: dict[int, Tensor | None] = {}  # by the identity of an item, which the monitor keeps alive

    def of(self, item: Item) -> Tensor | None:
        if id(item) not in self._views:
            self._views[id(item)] = None
            with suppress(UnreadableImage):
                self._views[id(item)] = self.reader.read_view(item)
        return self._views[id(item)]

    def tile(self, item: Item) -> Tile:
        view = self.of(item)
        caption = next(iter(item.captions), item.label or item.name)
        return Tile(to_picture(torch.zeros(3, 1, 1) if view is None else view), caption, item.name)

    def masked(self, items: list[Item], objective: Objective) -> list[Tile]:
        has_masks = type(objective).masked_views is not Objective.masked_views
        if has_masks and self._masked is None:
            with suppress(UnreadableImage):
                samples = [Sample(self.reader.read(item), item.label, item.captions or ("",)) for item in items]
                batch = objective.batch_builder()(samples, Draws(0, 0, len(samples)))
                self._masked = [Tile(masked_picture(*parts)) for parts in objective.masked_views(batch)]
        return self._masked or []


def _neighbours(items: list[Item], features: Tensor, views: Views) -> list[list[Tile]]:
    unit = F.normalize(features, dim=1)
    rows = []
    for query in range(max(0, len(items) - NEIGHBOUR_ROWS), len(items)):
        nearest = (unit @ unit[query]).topk(min(NEIGHBOURS + 1, len(items))).indices.tolist()
        rows.append(
            [views.tile(items[row]) for row in [query, *(row for row in nearest if row != query)][: NEIGHBOURS + 1]]
        )
    return rows
