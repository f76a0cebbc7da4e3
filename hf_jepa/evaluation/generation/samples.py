"""Whether a prior's images are of the class that was asked for, and like the real ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..features.labelled_features import Rows
from ..features.pixels import pixel_features
from ..intervals import wilson_interval
from ..probes.knn import knn_accuracy
from ..report.page import Gallery, Tile
from ..report.pictures import to_picture
from .fidelity import FeatureNetwork, Statistics
from .real_images import RealImages
from .sampling import generated, in_order, own_batches

SHOWN_CLASSES, SHOWN_OF_EACH, BATCH = 10, 5, 50
ACCURACY = "class_accuracy"


class Samples:
    """The judge of a class is a kNN on the pixels of real images, which owes nothing to the model."""

    shown_scores = (ACCURACY, "fid", "inception_score", "frechet_distance", "classifier_score")

    def __init__(
        self,
        bank: RealImages,
        held_out: RealImages | None,
        classes: Sequence[str],
        count: int,
        network: FeatureNetwork | None,
        statistics: Statistics | None,
    ) -> None:
        self.classes, self.network = classes, network
        self.labels = np.tile(np.arange(len(classes)), math.ceil(count / len(classes)))
        self.bank = self._rows(bank.views, self._numbers(bank))
        self.baselines = {"chance": {ACCURACY: 1 / len(classes)}}
        if held_out:
            real = self._rows(held_out.views, self._numbers(held_out))
            self.baselines["real"] = {ACCURACY: knn_accuracy(self.bank, real)}
        self.statistics = statistics or (network.statistics(self._through(network, bank.views)) if network else {})

    def describe(self) -> str:
        judged = f"{len(self.labels):,} samples, classified by a kNN on the pixels of {len(self.bank):,} real images"
        return judged + ", and their Fréchet distance" * bool(self.network)

    def measure(self, prior: Any) -> tuple[dict[str, float], list[Gallery]]:
        images = in_order(list(generated(prior, self.labels.tolist(), BATCH, seed=0)))
        scores = {ACCURACY: knn_accuracy(self.bank, self._rows(images, self.labels))}
        if self.network:
            scores |= self.network.scores(self._through(self.network, images), self.statistics)
        grid = images.unflatten(0, (-1, len(self.classes)))[:SHOWN_OF_EACH, :SHOWN_CLASSES]
        tiles = [
            [Tile(to_picture(image), name) for image, name in zip(row, self.classes, strict=False)] for row in grid
        ]
        return scores, [Gallery("Samples", "A column for each class, from the same noise at every step.", tiles)]

    def results(self, first: Mapping[str, float], latest: Mapping[str, float]) -> dict[str, Any]:
        accuracy, chance = latest[ACCURACY], self.baselines["chance"][ACCURACY]
        low, high = wilson_interval(accuracy, len(self.labels))
        real = f" and {self.baselines['real'][ACCURACY]:.1%} of real images" if "real" in self.baselines else ""
        return dict(latest) | {
            "baselines": {"untrained": dict(first), **self.baselines},
            "intervals": {ACCURACY: [low, high]},
            "verdict": f"{'Learning' if low > chance else 'No better than chance'}: a kNN on pixels takes "
            f"{accuracy:.1%} of the samples ({100 * low:.1f} to {100 * high:.1f}) for the class that was asked for, "
            f"against {chance:.1%} by chance{real}.",
        }

    def _numbers(self, real: RealImages) -> np.ndarray:
        number = {name: index for index, name in enumerate(self.classes)}
        return np.array([number.get(str(item.label), -1) for item in real.items])

    @staticmethod
    def _rows(images: Tensor, labels: np.ndarray) -> Rows:
        return Rows.of(pixel_features(images).numpy(), labels)

    @staticmethod
    def _through(network: FeatureNetwork, images: Tensor) -> torch.Tensor:
        return in_order([(rows, network(images[rows])) for rows in own_batches(len(images), BATCH)])
