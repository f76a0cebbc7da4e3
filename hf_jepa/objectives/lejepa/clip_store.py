"""The clips of a LeJEPA run, decoded once and kept in memory. On a CPU, decoding costs more than training."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from ...data.reading import CENTRE, ImageReader
from ...data.table import Item, SampleTable
from ...training.settings import TrainingSettings
from ..shared.fixed_samples import central_square, fixed_samples, with_more_frames
from ..shared.frozen_pass import FrozenPass, RowReader

CLIPS_AT_ONCE = 8


@dataclass(frozen=True)
class StoredClips(RowReader):
    pixels: list[Tensor] = field(default_factory=list)  # once filled: one tensor (clips, frames, size, size, 3)

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        return self.pixels[0][int(super().read(item))].movedim(-1, 1)


class ClipStore:
    """Keeps `count` clips, each as `frames` squares of `size` pixels."""

    def __init__(
        self, videos: SampleTable, reader: ImageReader, training: TrainingSettings, count: int, frames: int, size: int
    ) -> None:
        self.subset, self.training = fixed_samples(videos, reader, training.seed, count), training
        rows = {item.name: row for row, item in enumerate(self.subset.items())}
        self.reader = StoredClips(reader.settings, reader.image_size, rows, f"{frames} frames of each clip")
        self.read = partial(_channels_last, with_more_frames(reader, frames), size)

    def fill(self, model: Any, images: SampleTable, workers: int) -> float:
        decoding = FrozenPass(self.subset, self.read, self.training, self.reader.unreadable, "Decoding")
        outputs = decoding.run(lambda clips: [clips], ["cpu"], len(self.subset), CLIPS_AT_ONCE)
        self.reader.pixels[:] = outputs.tensors
        self.reader.gigabytes.append(outputs.tensors[0].nbytes / 1e9)
        return outputs.skipped_seconds


def _channels_last(reader: ImageReader, size: int, item: Item) -> Tensor:
    """Crops are resized fastest in this order."""
    return central_square(reader.read(item), size).movedim(1, -1)
