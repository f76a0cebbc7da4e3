"""The endless stream of training batches."""

import itertools
import signal
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import JepaError
from ..machine import STOP_SIGNALS
from .draws import Draws
from .image_set import ImageSet
from .order import BatchLayout, index_at

Batch = dict[str, Any]


@dataclass(frozen=True)
class Sample:
    image: Tensor  # (channels, height, width)
    label: int | None = None


BatchBuilder = Callable[[list[Sample], Draws], Batch]


@dataclass
class _MicroBatches(Dataset):
    images: ImageSet
    build: BatchBuilder
    layout: BatchLayout
    seed: int

    def __getitem__(self, micro_step: int) -> Batch | JepaError:
        first, size = self.layout.first_position(micro_step), self.layout.micro_batch
        indices = [index_at(position, len(self.images), self.seed) for position in range(first, first + size)]
        labels = self.images.labels
        try:
            samples = [Sample(self.images.read(i), int(labels.ids[i]) if labels else None) for i in indices]
        except JepaError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.
        return self.build(samples, Draws(self.seed, first, size))


def load_batches(
    images: ImageSet,
    build: BatchBuilder,
    layout: BatchLayout,
    *,
    seed: int,
    steps_done: int = 0,
    workers: int = 0,
    pin_memory: bool = False,
) -> Generator[Batch, None, None]:
    """This process's micro-batches from optimiser step `steps_done` on. Nothing earlier is read."""
    loader = DataLoader(
        _MicroBatches(images, build, layout, seed),
        batch_size=None,
        sampler=itertools.count(steps_done * layout.accumulation),
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    batches = iter(loader)
    try:
        for batch in batches:
            if isinstance(batch, JepaError):
                raise batch
            yield batch
    finally:
        # Left to the interpreter's exit, workers would be sent SIGTERM, ignore it, and be waited for.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _ignore_stop_signals(worker: int) -> None:
    """Signals reach the whole process group, and the trainer needs its workers to finish the step."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
