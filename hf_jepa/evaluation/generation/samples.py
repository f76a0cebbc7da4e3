"""Whether a prior's images are of the class that was asked for, and like the real ones."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...data.targets import Targets
from ...training.progress import Scores
from ..evaluator import Evaluator, Measurement, Results, Subject
from ..features.labelled_features import LabelledFeatures
from ..features.pixels import pixel_features
from ..metrics import wilson_interval
from ..probes.knn import knn_accuracy
from ..report.page import Gallery, Tile
from ..report.pictures import to_picture
from ..run_context import RunContext
from .fidelity import FeatureNetwork, Statistics
from .sampling import RealImages, gather_in_order, generated, own_batches

SHOWN_CLASSES, SHOWN_OF_EACH, BATCH = 10, 5, 50
ACCURACY = "class_accuracy"


class Samples(Evaluator):
    """Scores a prior's samples. Their class is judged by a kNN on real images' pixels, independently of the model."""

    prefixes = shown = (ACCURACY, "fid", "inception_score", "frechet_distance", "classifier_score")

    def __init__(
        self,
        run: RunContext,
        classes: Sequence[str],
        count: int,
        side: int,
        network: str | None,
        statistics: str | None,
    ) -> None:
        """`side` is the samples' resolution. `network` and `statistics` are the settings for a Fréchet distance."""
        self.classes, self.autocast = classes, run.accelerator.autocast
        self.labels = np.tile(np.arange(len(classes)), math.ceil(count / len(classes)))
        self.network: FeatureNetwork | None = None
        self.statistics: Statistics = {}
        if network:
            with run.accelerator.local_main_process_first():
                self.network = FeatureNetwork.load(network, run.accelerator.device)
            if statistics:
                self.statistics = self.network.read_statistics(Path(statistics).expanduser())

        bank = RealImages.read(run.data.train, run.reader.settings.knn_bank_size, run.reader, side, True)
        run.unreadable |= bank.unreadable
        self.bank = self._real_pixels(bank)
        self.baselines = {"chance": {ACCURACY: 1 / len(classes)}}
        if run.data.eval:
            held_out = RealImages.read(run.data.eval, run.reader.settings.knn_query_size, run.reader, side, True)
            run.unreadable_held_out |= held_out.unreadable
            self.baselines["real"] = {ACCURACY: knn_accuracy(self.bank, self._real_pixels(held_out))}
        if self.network and not self.statistics:
            self.statistics = self.network.statistics(_through(self.network, bank.views))

    def describe(self) -> str:
        judged = f"{len(self.labels):,} samples, classified by a kNN on the pixels of {len(self.bank):,} real images"
        return judged + (", and their Fréchet distance" if self.network else "")

    def measure(self, subject: Subject) -> Measurement:
        with self.autocast():
            images = gather_in_order(list(generated(subject.model, self.labels.tolist(), BATCH, seed=0)))
            scores = {ACCURACY: knn_accuracy(self.bank, _pixels(images, self.labels))}
            if self.network:
                scores |= self.network.scores(_through(self.network, images), self.statistics)
        grid = images.unflatten(0, (-1, len(self.classes)))[:SHOWN_OF_EACH, :SHOWN_CLASSES]
        tiles = [
            [Tile(to_picture(image), name) for image, name in zip(row, self.classes, strict=False)] for row in grid
        ]
        gallery = Gallery("Samples", "A column for each class, from the same noise at every step.", tiles)
        return Measurement(scores, lambda: [gallery])

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return scores["encoder"] | {
            "baselines": {"untrained": scores["untrained"], **self.baselines},
            "intervals": {ACCURACY: wilson_interval(scores["encoder"][ACCURACY], len(self.labels))},
            "scoring": self.describe(),
        }

    def judge(self, results: Results) -> None:
        accuracy, chance = results.latest[ACCURACY], self.baselines["chance"][ACCURACY]
        low, high = wilson_interval(accuracy, len(self.labels))
        real = f" and {self.baselines['real'][ACCURACY]:.1%} of real images" if "real" in self.baselines else ""
        results.verdict = (
            f"{'Learning' if low > chance else 'No better than chance'}: a kNN on pixels takes "
            f"{accuracy:.1%} of the samples ({100 * low:.1f} to {100 * high:.1f}) for the class that was asked for, "
            f"against {chance:.1%} by chance{real}."
        )

    def _real_pixels(self, real: RealImages) -> LabelledFeatures:
        return _pixels(real.views, Targets("multiclass", self.classes).encode(item.label for item in real.items))


def _pixels(images: Tensor, labels: np.ndarray) -> LabelledFeatures:
    return LabelledFeatures.of(pixel_features(images).numpy(), labels)


def _through(network: FeatureNetwork, images: Tensor) -> Tensor:
    return gather_in_order([(rows, network(images[rows])) for rows in own_batches(len(images), BATCH)])
