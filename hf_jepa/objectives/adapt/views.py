"""The fixed views of an adapting run, and the one pass of the parent over them."""

import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import Dataset

from ...backbones.vit.backbone import Vit
from ...common.console import progress_bar
from ...data.formats import UnreadableImage
from ...data.image_set import ImageSet, Item, Subset
from ...data.loading import load_in_workers
from ...data.reading import CENTRE, ImageReader
from ...data.rng import Draws, Purpose, generator
from ...data.unreadable import UnreadableFiles
from ...training.processes import on_main_process
from ...training.settings import TrainingSettings
from .objective import Adapt, Batches, Stored

TOKENS_AT_ONCE = 2048  # on a CPU, whose caches hold no more; a GPU takes 16 times as many
DRY_RUN_ROUNDS = 3


@dataclass(frozen=True)
class ViewReader(ImageReader):
    """Reads an image as its fixed views (views, channels, size, size), which depend only on the seed and its row."""

    images: ImageReader = field(kw_only=True)
    batches: Batches = field(kw_only=True)
    seed: int = 0
    rows: dict[str, int] = field(default_factory=dict)  # by an item's name

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        row = self.rows[item.name]
        # Its own seed, or these views would be drawn from the numbers that choose a step's patches.
        random = generator(self.seed, Purpose.VIEWS, row)
        draws = Draws(int(random.integers(2**63)), 0, 1)
        return self.batches.views_of([self.images.read(item, tuple(random.random(2)))], draws)[0]


@dataclass(frozen=True)
class RowReader(ImageReader):
    """Reads an image as its row in the objective's cache."""

    rows: dict[str, int] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    holds_pixels: bool = False  # as the cache does if the first stage is trained
    gigabytes: list[float] = field(default_factory=list)  # known once the cache is filled

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        if item.name in self.unreadable:
            raise UnreadableImage(self.unreadable[item.name])
        return torch.tensor(self.rows[item.name])

    def describe_cache(self) -> str:
        contents = "the fixed views" if self.holds_pixels else "the frozen blocks' output"
        return f"{contents}, {sum(self.gigabytes):.2g} GB in memory"


class ViewStore:
    """Runs the parent over the fixed views, to fit the targets and, if the run has a cache, to fill it."""

    def __init__(self, objective: Adapt, reader: ImageReader, images: ImageSet, training: TrainingSettings) -> None:
        settings, self.objective, self.training = objective.settings, objective, training
        order = generator(training.seed, Purpose.VIEWS).permutation(len(images))
        self.fitted_images = settings.num_fitted_images
        self.chosen = Subset(images, order[: settings.num_images or self.fitted_images])
        self.subset = self.chosen if settings.num_images else None
        self.is_cached = bool(settings.num_images and settings.cache_gb and training.max_steps)
        rows = {item.name: row for row, item in enumerate(self.chosen.items())}
        shared: dict[str, Any] = {"settings": reader.settings, "image_size": reader.image_size, "rows": rows}
        self.views = ViewReader(**shared, images=reader, batches=objective.batches, seed=training.seed)
        self.rows = RowReader(**shared, holds_pixels=objective.first_trained == 0)
        self.reader = self.rows if self.is_cached else self.views if settings.num_images else reader

    def fill(self, model: Any, images: ImageSet, workers: int) -> float:
        objective, is_dry = self.objective, getattr(self.training, "dry_run", False)
        if not self.training.max_steps or (objective.shared.is_fitted and not self.is_cached):
            return 0.0
        count = len(self.chosen) if self.is_cached else min(len(self.chosen), self.fitted_images)
        started, done = time.monotonic(), 0
        inputs, features, is_read = torch.empty(0), torch.empty(0), np.zeros(count, dtype=bool)
        with closing(self._passes(model, count, workers)) as rounds:
            for number, parts in enumerate(rounds, start=1):
                for rows, own_inputs, own_features in parts:
                    if not len(features):
                        inputs = own_inputs.new_zeros(
                            count * self.is_cached, *own_inputs.shape[1:], device=model.device
                        )
                        features = own_features.new_zeros(count, *own_features.shape[1:])
                    features[rows], is_read[rows], done = own_features, True, done + len(rows)
                    if self.is_cached:
                        inputs[rows] = own_inputs.to(model.device)
                if is_dry and done and number >= DRY_RUN_ROUNDS:
                    break
        if not done:
            raise UnreadableFiles(0, self.rows.unreadable).error("None of the chosen images can be read")
        skipped_seconds = (time.monotonic() - started) * (count - done) / done if is_dry else 0.0

        if not objective.shared.is_fitted:
            self._fit_targets(features[np.flatnonzero(is_read)[: self.fitted_images]])
        if self.is_cached:
            targets = [objective.shared(part.to(model.device)) for part in features.split(TOKENS_AT_ONCE)]
            objective.cache = Stored(inputs, torch.cat(targets))
            self.rows.gigabytes.append(inputs.nbytes / 1e9)
        return skipped_seconds

    def _fit_targets(self, features: Tensor) -> None:
        """Fit on the main process alone, since a solver's result may differ between machines."""
        shared = self.objective.shared

        def fitted() -> dict[str, Tensor]:
            shared.fit(features)
            return {name: tensor.cpu() for name, tensor in shared.state_dict().items()}

        shared.load_state_dict(on_main_process(fitted))

    def _passes(self, model: Any, count: int, workers: int) -> Any:
        """Yield, round by round, all processes' rows with their inputs and features, on the CPU."""
        state, objective = PartialState(), self.objective
        stages = Vit(objective.parent_encoder(model)).stages()
        tokens = TOKENS_AT_ONCE * (16 if state.device.type == "cuda" else 1)
        size = max(1, tokens // (objective.settings.num_views * objective.batches.model.cells))
        parts = [range(count)[first : first + size] for first in range(0, count, size)]
        parts += [range(0)] * (-len(parts) % state.num_processes)  # so that every process has a part in every round
        own = _Parts(self.chosen, self.views, parts[state.process_index :: state.num_processes])
        quiet = self.training.disable_tqdm or not state.is_main_process
        with closing(load_in_workers(own, workers, collate=tuple)) as loaded:
            for views, unreadable in progress_bar(loaded, total=len(own), desc="Frozen blocks", disable=quiet):
                results = []
                if views:
                    with self.training.autocast(state.device):
                        outputs = objective.parent_pass(stages, torch.stack(list(views.values())).to(state.device))
                    results.append((list(views), *(each.cpu() for each in outputs)))
                self.rows.unreadable.update(gather_object(list(unreadable.items())))
                yield gather_object(results)


@dataclass
class _Parts(Dataset):
    images: ImageSet
    reader: ViewReader
    parts: list[range]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, number: int) -> tuple[dict[int, Tensor], dict[str, str]]:
        views, unreadable = {}, {}
        for row in self.parts[number]:
            item = self.images.item(row)
            try:
                views[row] = self.reader.read(item)
            except UnreadableImage as error:  # The training loop counts and reports it.
                unreadable[item.name] = str(error)
        return views, unreadable
