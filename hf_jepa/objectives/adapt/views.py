"""The fixed views of an adapting run, and the one pass of the parent over them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...common.processes import on_main_process
from ...data.reading import CENTRE, ImageReader
from ...data.rng import Draws, Purpose, generator
from ...data.table import Item, SampleTable
from ...training.settings import TrainingSettings
from ..shared.fixed_samples import fixed_samples
from ..shared.frozen_pass import FrozenPass, RowReader
from .objective import Adapt, Batches, Stored

TOKENS_AT_ONCE = 2048  # on a CPU, whose caches hold no more; a GPU takes 16 times as many
FEWEST_CELLS = 32  # A convolutional network has far more in its first stages than in its last.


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


class ViewStore:
    """Runs the parent over the fixed views, to fit the targets and, if the run has a cache, to fill it."""

    def __init__(self, objective: Adapt, reader: ImageReader, images: SampleTable, training: TrainingSettings) -> None:
        settings, self.objective, self.training = objective.settings, objective, training
        self.fitted_images = settings.num_fitted_images
        self.chosen = fixed_samples(images, reader, training.seed, settings.num_images or self.fitted_images)
        self.subset = self.chosen if settings.num_images else None
        self.is_cached = bool(settings.num_images and settings.cache_gb and training.max_steps)
        rows = {item.name: row for row, item in enumerate(self.chosen.items())}
        shared: dict[str, Any] = {"settings": reader.settings, "image_size": reader.image_size, "rows": rows}
        self.views = ViewReader(**shared, images=reader, batches=objective.batches, seed=training.seed)
        self.rows = RowReader(
            **shared, contents="the frozen blocks' output" if objective.first_trained else "the fixed views"
        )
        self.reader = self.rows if self.is_cached else self.views if settings.num_images else reader

    def fill(self, model: Any, images: SampleTable, workers: int) -> float:
        objective = self.objective
        if not self.training.max_steps or (objective.shared.is_fitted and not self.is_cached):
            return 0.0
        encoder, shape = objective.parent_encoder(model), objective.batches.model
        is_by_frame = shape.frame_by_frame

        def parent(views: Tensor) -> tuple[Tensor, Tensor]:
            if is_by_frame:  # Each clip's results are (frames, views, ...).
                frames = objective.parent_pass(views.transpose(1, 2).flatten(0, 1), encoder)
                inputs, features = (each.unflatten(0, (len(views), -1)) for each in frames)
            else:
                inputs, features = objective.parent_pass(views, encoder)
            return inputs if self.is_cached else inputs[:, :0], features

        count = len(self.chosen) if self.is_cached else min(len(self.chosen), self.fitted_images)
        tokens = TOKENS_AT_ONCE * (16 if model.device.type == "cuda" else 1)
        cells = max(shape.grid_size**2, FEWEST_CELLS) * (shape.num_frames // shape.tubelet_size)
        batch_size = max(1, tokens // (objective.settings.num_views * cells))
        frozen = FrozenPass(self.chosen, self.views.read, self.training, self.rows.unreadable, "Frozen blocks")
        (inputs, features), rows, skipped_seconds = frozen.run(parent, (model.device, "cpu"), count, batch_size)

        if not objective.shared.is_fitted:
            fitted = features[rows[: self.fitted_images]]
            self._fit_targets(fitted.transpose(1, 2) if is_by_frame else fitted)
        if is_by_frame:
            inputs, features = inputs.flatten(0, 1), features.flatten(0, 1)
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
