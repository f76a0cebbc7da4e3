"""One pass of a frozen network over some of a run's images, whose results a method then trains on."""

import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import Dataset

from ...common.console import progress_bar
from ...data.formats import UnreadableFiles, UnreadableImage
from ...data.reading import CENTRE, ImageReader
from ...data.table import Item, SampleTable
from ...data.workers import load_in_workers
from ...training.settings import TrainingSettings

DRY_RUN_ROUNDS = 3


@dataclass(frozen=True)
class RowReader(ImageReader):
    """Reads an image as its row in an objective's cache."""

    rows: dict[str, int] = field(default_factory=dict)  # by an item's name
    contents: str = ""  # what the cache holds, for the printed plan
    unreadable: dict[str, str] = field(default_factory=dict)
    gigabytes: list[float] = field(default_factory=list)  # known once the cache is filled

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        if item.name in self.unreadable:
            raise UnreadableImage(self.unreadable[item.name])
        return torch.tensor(self.rows[item.name])

    def describe_cache(self) -> str:
        return f"{self.contents}, {sum(self.gigabytes):.2g} GB in memory"


class Outputs(NamedTuple):
    tensors: list[Tensor]  # each with a row for every image, which is zero if that was not read
    rows: np.ndarray  # those that were read
    skipped_seconds: float  # the work that a dry run left out


@dataclass(frozen=True)
class FrozenPass:
    """Shares the images out among the processes, and gives each process all results."""

    images: SampleTable
    read: Callable[[Item], Tensor]
    training: TrainingSettings
    unreadable: dict[str, str]  # to which it adds the images that cannot be read
    title: str  # of its progress bar

    def run(
        self,
        network: Callable[[Tensor], Sequence[Tensor]],
        devices: Sequence[torch.device | str],
        count: int,
        batch_size: int,
    ) -> Outputs:
        """Apply `network` to the first `count` images, and keep each of its outputs on one of `devices`."""
        is_dry, skipped_seconds = getattr(self.training, "dry_run", False), 0.0
        tensors, is_read = list[Tensor](), np.zeros(count, dtype=bool)
        ends: list[float] = []  # of the rounds; the first is slow, as it also allocates the memory for all
        with closing(self._rounds(network, count, batch_size)) as rounds:
            for parts in rounds:
                for rows, outputs in parts:
                    tensors = tensors or [
                        output.new_zeros(count, *output.shape[1:], device=device)
                        for output, device in zip(outputs, devices, strict=True)
                    ]
                    for tensor, output in zip(tensors, outputs, strict=True):
                        tensor[rows] = output.to(tensor.device)
                    is_read[rows] = True
                if tensors:
                    ends.append(time.monotonic())
                if is_dry and len(ends) > DRY_RUN_ROUNDS:
                    rounds_left = (count - is_read.sum()) / (batch_size * PartialState().num_processes)
                    skipped_seconds = float(rounds_left * np.median(np.diff(ends)))
                    break
        if not is_read.any():
            raise UnreadableFiles(0, self.unreadable).error("None of the chosen images can be read")
        return Outputs(tensors, np.flatnonzero(is_read), skipped_seconds)

    def _rounds(
        self, network: Callable[[Tensor], Sequence[Tensor]], count: int, size: int
    ) -> Generator[Any, None, None]:
        """Yield, round by round, all processes' rows with their outputs, on the CPU."""
        state, training = PartialState(), self.training
        parts = [range(count)[first : first + size] for first in range(0, count, size)]
        parts += [range(0)] * (-len(parts) % state.num_processes)  # so that every process has a part in every round
        own = _Parts(self.images, self.read, parts[state.process_index :: state.num_processes])
        quiet = training.disable_tqdm or not state.is_main_process
        with closing(load_in_workers(own, training.dataloader_num_workers, collate=tuple)) as loaded:
            for inputs, unreadable in progress_bar(loaded, total=len(own), desc=self.title, disable=quiet):
                results = []
                if inputs:
                    with training.autocast(state.device):
                        outputs = network(torch.stack(list(inputs.values())).to(state.device))
                    results.append((list(inputs), [output.cpu() for output in outputs]))
                self.unreadable.update(gather_object(list(unreadable.items())))
                yield gather_object(results)


@dataclass
class _Parts(Dataset):
    images: SampleTable
    read: Callable[[Item], Tensor]
    parts: list[range]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, number: int) -> tuple[dict[int, Tensor], dict[str, str]]:
        inputs, unreadable = {}, {}
        for row in self.parts[number]:
            item = self.images.item(row)
            try:
                inputs[row] = self.read(item)
            except UnreadableImage as error:  # The training loop counts and reports it.
                unreadable[item.name] = str(error)
        return inputs, unreadable
