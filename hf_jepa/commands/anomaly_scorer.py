"""Running an encoder over the good and the scored images of `hf-jepa anomalies`."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..common.console import say
from ..common.errors import UsageError
from ..data.copies import NEARNESS
from ..data.groups import check_group_column, scored_groups
from ..data.reading import ImageReader
from ..data.segmentation_masks import MaskFormat, check_fit
from ..data.table import Item
from ..evaluation.dense.anomalies import Detection, Detector, PatchBank
from ..evaluation.dense.views import DenseSubject, WholeImages
from .anomaly_data import AnomalyData

MAX_COMPARED = 200  # scored images, to see whether they show the good ones' scenes


class Scorer:
    def __init__(self, images: AnomalyData, reader: ImageReader, workers: int) -> None:
        self.images, self.read = images, WholeImages(reader, len(images.good) + len(images.scored), workers)
        is_video = reader.settings.is_video
        masked = [item for item in images.scored if item.mask and not is_video and images.is_faulty(item) is not None]
        self.masks = MaskFormat.find(masked, reader.settings, marks_faults=True) if masked else None
        faulty = [item for item in images.scored if images.is_faulty(item)]
        self.warnings: list[str] = []
        self.good, self.groups = self._grouped(images.good) if images.good else ([], {})
        if self.masks:
            say(f"The masks are {self.masks.describe()}.")
        if not is_video and (lacking := [item for item in faulty if not item.mask]):
            effect = "so their pixels are not scored" if self.masks else "so there is no pixel AUROC"
            say(f"Note: no mask was found for {len(lacking):,} of the {len(faulty):,} faulty images, {effect}.")

    def _grouped(self, good: list[Item]) -> tuple[list[Item], dict[str, int]]:
        """The readable good images, and the group of each by its name.

        A scene that comes again among the scored images is a fixed view, whose other shots a new image may rely on.
        """
        settings, scored = self.read.settings, self.images.scored
        table, pictures = self.read.thumbnails(good)
        check_group_column([table], settings)
        groups, self.warnings = scored_groups([table], pictures, settings)
        if scored and not settings.group_column and len(set(groups)) < len(groups):
            _, others = self.read.thumbnails(scored[:: 1 + len(scored) // MAX_COMPARED])
            if _show_the_same_scenes(pictures, groups, others):
                groups, self.warnings = np.arange(len(groups)), []
        for warning in self.warnings:
            say(f"Warning: {warning}")
        return list(table.items()), dict(zip(table.names(), groups.tolist(), strict=True))

    def detector(self, subject: DenseSubject) -> Detector:
        bank = PatchBank(len(self.images.good))
        for item, image, grid in self.read.grids(subject, self.good, f"Good images ({subject.name})"):
            bank.add(grid, _key(image), self.groups[item.name])
        if len(bank.held_out) < 2:
            raise UsageError("At least two different good images are needed, and twenty or more are better.")
        return bank.detector()

    def distances(
        self, subject: DenseSubject, detector: Detector, items: list[Item], detection: Detection
    ) -> Iterator[tuple[Item, Tensor, Tensor]]:
        """Yield each item with its pixels and its patches' distances, and add the labelled ones to `detection`."""
        for item, image, grid in self.read.grids(subject, items, f"Scoring ({subject.name})"):
            distances = detector.distances(grid, _key(image))
            if (is_faulty := self.images.is_faulty(item)) is not None:
                detection.add(distances, is_faulty, self._mask(item, image, is_faulty))
            yield item, image, distances

    def aurocs(self, subject: DenseSubject) -> dict[str, float]:
        labelled = [item for item in self.images.scored if self.images.is_faulty(item) is not None]
        for _ in self.distances(subject, self.detector(subject), labelled, detection := Detection()):
            pass
        return detection.results()

    def _mask(self, item: Item, image: Tensor, is_faulty: bool) -> np.ndarray | None:
        if self.masks and item.mask:
            check_fit(item, image.shape, (mask := self.masks.read(item)).shape)
            return mask
        return np.zeros(image.shape[1:], dtype=np.int8) if self.masks and not is_faulty else None


def _show_the_same_scenes(good: np.ndarray, groups: np.ndarray, scored: np.ndarray) -> bool:
    """Whether many of the `scored` thumbnails are far nearer to a good one than the good scenes are to each other."""
    known, new = (torch.from_numpy(each).flatten(1).double() for each in (good, scored))
    between = torch.cdist(known, known).masked_fill(torch.from_numpy(groups[:, None] == groups), torch.inf).amin(1)
    nearest = torch.cdist(new, known, compute_mode="donot_use_mm_for_euclid_dist").amin(1)
    nearest = nearest[nearest > 0]  # A good image that is also scored shows nothing.
    return len(nearest) > 0 and bool(nearest.quantile(0.25) < NEARNESS * between.median())


def _key(image: Tensor) -> bytes:
    """What copies of an image have in common."""
    return hashlib.sha256(image.numpy().tobytes()).digest()
