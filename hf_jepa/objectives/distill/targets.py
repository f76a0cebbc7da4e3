"""The teacher's one pass over the images of a distilling run."""

import math
from functools import partial
from typing import Any

from accelerate import PartialState
from torch import Tensor

from ...common.errors import UsageError
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.table import Item, SampleTable
from ...data.transforms import evaluation_view
from ...training.settings import TrainingSettings
from ..shared.frozen_pass import FrozenPass, RowReader
from .objective import Distill, Stored

MEASURED_IMAGES = 512  # from which the mean and the spread of the teacher's features are taken
IMAGES_AT_ONCE = 8  # on a CPU, whose caches hold no more; a GPU takes 16 times as many


class TargetStore:
    """Runs the teacher, to measure its features and, if the run has fixed images, to store them."""

    def __init__(
        self, objective: Distill, reader: ImageReader, images: SampleTable, training: TrainingSettings
    ) -> None:
        self.objective, self.training, count = objective, training, objective.settings.num_images
        order = generator(training.seed, Purpose.VIEWS).permutation(len(images))
        self.chosen = images.take(order[: count or MEASURED_IMAGES])
        self.subset = self.chosen if count else None
        rows = {item.name: row for row, item in enumerate(self.chosen.items())}
        self.rows = RowReader(reader.settings, reader.image_size, rows, "the images and the teacher's features")
        self.reader = self.rows if count and training.max_steps else reader
        self.read_square = partial(_central_square, reader, objective.batches.view_size)

    def fill(self, model: Any, images: SampleTable, workers: int) -> float:
        objective, device = self.objective, PartialState().device
        is_measured = bool(objective.pooled_head.mean.any())
        if not self.training.max_steps or (is_measured and not self.subset):
            return 0.0
        teacher = FrozenPass(self.chosen, self.read_square, self.training, self.rows.unreadable, "Teacher")
        batch_size = IMAGES_AT_ONCE * (16 if device.type == "cuda" else 1)
        outputs = teacher.run(objective.to_store, [device] * 3, len(self.chosen), batch_size)
        stored = Stored(*outputs.tensors)
        if not math.isfinite(stored.pooled.sum()):
            raise UsageError(
                f"The features of {objective.teacher.name} are not finite. Look for huge values in images."
            )
        if not is_measured:
            self._measure(Stored(*(tensor[outputs.rows[:MEASURED_IMAGES]] for tensor in stored)))
        if self.subset:
            objective.cache = stored
            self.rows.gigabytes.append(sum(tensor.nbytes for tensor in stored) / 1e9)
        return outputs.skipped_seconds

    def _measure(self, stored: Stored) -> None:
        for head, targets in zip(self.objective.heads(), (stored.pooled, stored.grids.movedim(1, -1)), strict=False):
            head.fit(targets)


def _central_square(reader: ImageReader, size: int, item: Item) -> Tensor:
    return evaluation_view(reader.read(item), size)
