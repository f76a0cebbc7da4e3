"""The segmentation probe: a linear map from each patch's features to the classes of its pixels."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...common.errors import UsageError
from ...data.groups import every_nth
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.segmentation_masks import IGNORED, MaskFormat, check_fit
from ...data.table import Item, SampleTable
from ...training.progress import Scores
from ..evaluator import Evaluator, Measurement, Subject
from ..features.labelled_features import LabelledFeatures
from ..features.probe_split import ProbeSplit
from ..metrics import Groups, bootstrapped, interval_of
from ..probes.linear_models import LinearClassifier
from ..report.pictures import mask_gallery
from .views import DenseSubject, WholeImages

MIOU, PIXEL_ACCURACY, IOU = "segment_miou", "segment_pixel_accuracy", "segment_iou_"  # the last before a class
CELLS = 24  # along an image's shorter side
MAX_FITTED_IMAGES, MAX_PATCHES = 1000, 100_000
STRENGTH = 0.01
BALANCE = 0.25  # A class's weight in the loss is its frequency to minus this power.
SHOWN = 6
MAX_LOGITS = 2**25  # that are resized at once
ONLY_ONE_MASK = "Only one image has a mask, and the segment probe needs another to score on."
PROTOCOL = (
    "logistic regression from standardised patch features to each patch's shares of the classes; the logits are "
    "resized to each mask, and intersections and unions are summed over all images"
)


class Patches(NamedTuple):
    """Some patches of one image."""

    features: np.ndarray  # (patches, width)
    shares: np.ndarray  # (patches, classes)
    device: torch.device  # that the features came from


class Segmenter(nn.Module):
    """The fitted probe. In its masks, the classes with `names` have the `mask_values`."""

    output_names = ("logits",)

    def __init__(self, layer: nn.Linear, names: list[str], mask_values: list[int]) -> None:
        super().__init__()
        self.layer, self.names, self.mask_values = layer, names, mask_values

    @classmethod
    def restored(cls, values: dict[str, Any], tensors: dict[str, Tensor]) -> "Segmenter":
        classes, width = tensors["layer.weight"].shape
        segmenter = cls(nn.Linear(width, classes, device="meta"), values["labels"], values["mask_values"])
        segmenter.load_state_dict(tensors, assign=True)
        return segmenter.requires_grad_(False)

    def facts(self) -> dict[str, Any]:
        """All that it has besides its weights."""
        return {"labels": self.names, "mask_values": self.mask_values}

    def forward(self, grids: Tensor) -> tuple[Tensor]:
        """From patch features (batch, rows, columns, width) to logits (batch, classes, rows, columns)."""
        return (self.layer(grids).movedim(-1, 1),)

    def mask(self, grid: Tensor, shape: Sequence[int]) -> np.ndarray:
        return np.array(self.mask_values, dtype=np.uint8)[upsampled_classes(self.layer(grid), shape)]


class Segmentation(Evaluator):
    """Fits the probe to the masks of some images, and scores it on those of others. Its subjects are dense ones."""

    prefixes, shown = ("segment_",), (MIOU,)
    held_out_turn = 5, 0  # With no test images: one of how many groups is scored, and which

    def __init__(
        self,
        train: list[Item],
        test: list[Item],
        others: list[Item],
        reader: ImageReader,
        workers: int = 0,
        is_quiet: bool = False,
    ) -> None:
        """The masks of `others` only help to tell what the values mean."""
        self.images = WholeImages(reader, len(train) + len(test), workers, is_quiet)
        self.masks = MaskFormat.find([*train, *test, *others], reader.settings)
        if len(self.masks.values) < 2:
            raise UsageError("The masks hold only one class, so there is nothing to tell apart.")
        tables, thumbnails = zip(*(self.images.thumbnails(part) for part in (train, test) if part), strict=True)
        split = ProbeSplit.of(tables[0], tables[1] if test else None, np.concatenate(thumbnails), reader.settings)
        if not test:
            if len(tables[0]) < 2:
                raise UsageError(ONLY_ONE_MASK)
            is_scored = every_nth(split.groups, *self.held_out_turn)
            split = split.divided(np.flatnonzero(~is_scored), np.flatnonzero(is_scored))
        items = [item for table in tables for item in table.items()]
        self.train = [items[row] for row in split.fitted[:MAX_FITTED_IMAGES]]
        self.test = [items[row] for row in split.scored]
        self.groups, self.warnings, self.leaks = split.scored_groups, split.about_groups, split.leaks

    def measure(self, subject: Subject) -> Measurement:
        assert isinstance(subject, DenseSubject)
        return self._score(subject, _fitted(self._patches(subject, self.train)))

    def measure_and_fit(self, subject: DenseSubject, learns_from_test: bool) -> tuple[Measurement, Segmenter]:
        """Also return the probe, which after it is scored may be fitted again to all images."""
        patches = self._patches(subject, self.train)
        measured = self._score(subject, probe := _fitted(patches))
        if learns_from_test:
            probe = _fitted(patches + self._patches(subject, self.test[:MAX_FITTED_IMAGES]))
        layer = probe.as_layer().float().to(probe.rows.device)
        return measured, Segmenter(layer, self.masks.names, self.masks.written_values)

    def _score(self, subject: DenseSubject, probe: LinearClassifier) -> Measurement:
        counts, shown = [], list[Any]()
        for item, image, grid, mask in self._read(subject, self.test, f"Segmenting ({subject.name})"):
            predicted = upsampled_classes(probe(grid), mask.shape)
            counts.append(overlaps(predicted, mask, len(self.masks.values)))
            if len(shown) < SHOWN:
                shown.append((item.name, image, mask, predicted))
        scores, per_image = iou_scores(np.array(counts), self.masks.names, self.groups)
        return Measurement(scores, partial(mask_gallery, shown, self.masks.names), {MIOU: per_image})

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        summaries = {subject: self._summary(own) for subject, own in scores.items() if MIOU in own}
        facts = {"train_images": len(self.train), "test_images": len(self.test), "repeated_test_images": self.leaks}
        return {
            "segment": summaries.pop("encoder") | facts | {"masks": self.masks.describe(), "protocol": PROTOCOL},
            "baselines": {subject: {"segment": summary} for subject, summary in summaries.items()},
        }

    def _summary(self, scores: Scores) -> dict[str, Any]:
        ious = {name: scores[IOU + name] for name in self.masks.names if IOU + name in scores}
        own = {"miou": scores[MIOU], "interval": interval_of(scores, MIOU, 0), "pixel_accuracy": scores[PIXEL_ACCURACY]}
        return own | {"iou": ious}

    def _patches(self, subject: DenseSubject, items: list[Item]) -> list[Patches]:
        random, patches = generator(0, Purpose.SUBSET), []
        for _, _, grid, mask in self._read(subject, items, f"Fitting ({subject.name})"):
            shares = class_shares(mask, grid.shape[0], grid.shape[1], len(self.masks.values))
            kept = random.permutation(np.flatnonzero(shares.any(axis=1)))[: MAX_PATCHES // len(self.train)]
            patches.append(Patches(grid.flatten(0, 1).cpu().numpy()[kept], shares[kept], grid.device))
        return patches

    def _read(
        self, subject: DenseSubject, items: list[Item], title: str
    ) -> Iterator[tuple[Item, Tensor, Tensor, np.ndarray]]:
        for item, image, grid in self.images.grids(subject, items, title):
            check_fit(item, image.shape, (mask := self.masks.read(item)).shape)
            yield item, image, grid, mask


def _fitted(patches: list[Patches]) -> LinearClassifier:
    targets = np.concatenate([each.shares for each in patches])
    if not len(targets):
        raise UsageError("Every pixel of the training masks is ignored.")
    targets *= targets.mean(axis=0).clip(min=1e-4) ** -BALANCE
    targets /= targets.sum(axis=1).mean()
    rows = LabelledFeatures.of(np.concatenate([each.features for each in patches]), targets, patches[0].device)
    return LinearClassifier(rows).fit(STRENGTH)


def masked_rows(images: SampleTable, most: int | None = None) -> SampleTable:
    """The samples that have masks, or `most` of them, in a seeded order."""
    rows = [row for row, mask in enumerate(images.columns["mask"]) if mask]
    return images.take(generator(0, Purpose.SUBSET).permutation(rows)[:most])


def class_shares(mask: np.ndarray, rows: int, columns: int, classes: int) -> np.ndarray:
    """The share of each class among each patch's pixels, as (patches, classes). Ignored pixels count for none."""
    down, across = (np.arange(side) * cells // side for side, cells in zip(mask.shape, (rows, columns), strict=True))
    slots = (down[:, None] * columns + across) * (classes + 1) + mask - IGNORED
    counts = np.bincount(slots.ravel(), minlength=rows * columns * (classes + 1)).reshape(-1, classes + 1)
    return (counts[:, 1:] / counts.sum(axis=1, keepdims=True).clip(min=1)).astype(np.float32)


def upsampled_classes(logits: Tensor, shape: Sequence[int]) -> np.ndarray:
    """Resize `logits` (rows, columns, classes) to a mask's `shape`, a few classes at a time, and take the highest."""
    best, classes = logits.new_full(tuple(shape), -torch.inf), logits.new_zeros(tuple(shape), dtype=torch.int64)
    for first in range(0, logits.shape[-1], step := max(1, MAX_LOGITS // best.numel())):
        part = logits[None, ..., first : first + step].movedim(-1, 1)
        highest, number = F.interpolate(part, tuple(shape), mode="bilinear")[0].max(dim=0)
        best, classes = best.maximum(highest), classes.where(best >= highest, first + number)
    return classes.cpu().numpy()


def overlaps(predicted: np.ndarray, mask: np.ndarray, classes: int) -> np.ndarray:
    """Count each class's pixels that are right, that are predicted and that are true, as (3, classes)."""
    predicted, mask = predicted[mask != IGNORED], mask[mask != IGNORED]
    return np.array([np.bincount(each, minlength=classes) for each in (mask[predicted == mask], predicted, mask)])


def iou_scores(counts: np.ndarray, names: Sequence[str], groups: Groups = None) -> tuple[Scores, np.ndarray]:
    """Score the `overlaps` (images, 3, classes). Also returns each image's own mean IoU, as a byte."""
    right, unions = counts[:, 0], counts[:, 1] + counts[:, 2] - counts[:, 0]

    def ious(weights: np.ndarray) -> np.ma.MaskedArray:  # A class that is neither true nor predicted has none.
        return weights @ right / np.ma.masked_equal(weights @ unions, 0)

    def mean(weights: np.ndarray) -> float:
        return float(np.ma.filled(ious(weights).mean(), 0))

    scores = bootstrapped(MIOU, mean, len(counts), counts.size, groups=groups)
    scores[PIXEL_ACCURACY] = float(right.sum() / max(1, counts[:, 2].sum()))
    by_class = zip(names, ious(np.ones(len(counts))).tolist(), strict=True)
    scores |= {IOU + name: iou for name, iou in by_class if iou is not None}
    return scores, (255 * (right / np.ma.masked_equal(unions, 0)).mean(axis=1)).filled(0).astype(np.uint8)
