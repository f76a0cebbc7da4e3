"""The objects that an annotator marked in an image, as a label and as a mask."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

NO_OBJECTS = "[]"  # the label of an image in which nothing is marked, which also reads as no tags
BACKGROUND = "background"


class Outline(NamedTuple):
    """One object, as polygons or as COCO's run lengths."""

    name: str  # of its class
    polygons: Sequence[Sequence[float]] = ()  # each x, y, x, y and so on
    runs: dict[str, Any] | None = None
    is_box: bool = False

    @classmethod
    def box(cls, name: str, left: float, top: float, right: float, bottom: float) -> "Outline":
        return cls(name, [[left, top, right, top, right, bottom, left, bottom]], is_box=True)


@dataclass(frozen=True)
class Outlines:
    """All objects in one image. It serves as an `Item.mask`, and is drawn only when that is read."""

    objects: Sequence[Outline]
    shape: tuple[int, int] | None = None  # the image's height and width, if its annotation says them
    are_shares: bool = False  # whether the points are shares of the width and height, and not pixels

    def __call__(self) -> "Outlines":
        return self

    @property
    def names(self) -> list[str]:
        return sorted({each.name for each in self.objects})

    @property
    def label(self) -> str:
        """A class, if all objects have the same, and otherwise a list of tags."""
        return self.names[0] if len(self.names) == 1 else json.dumps(self.names, ensure_ascii=False)

    def draw(self, height: int, width: int, classes: Sequence[str]) -> np.ndarray:
        """Each pixel's place in `classes`, which begin with the background. Small objects lie on top of large ones."""
        from pycocotools import mask as coco

        encoded = [(self._run_lengths(each, height, width), classes.index(each.name)) for each in self.objects]
        numbers = np.zeros((height, width), dtype=np.int64)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its own use of NumPy
            for runs, number in sorted(encoded, key=lambda pair: -int(coco.area(pair[0]))):
                numbers[coco.decode(runs) == 1] = number
        return numbers

    def _run_lengths(self, outline: Outline, height: int, width: int) -> Any:
        from pycocotools import mask as coco

        if runs := outline.runs:
            return coco.frPyObjects(runs, height, width) if isinstance(runs["counts"], list) else runs
        sides, polygons = np.array([width, height]), []
        for polygon in outline.polygons:
            points = np.reshape(polygon, (-1, 2)) * (sides if self.are_shares else 1)
            polygons.append(points.clip(-sides, 2 * sides).ravel().tolist())  # Memory grows with an edge's length.
        return coco.merge(coco.frPyObjects(polygons, height, width))
