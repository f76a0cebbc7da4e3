"""The prior's objective: trains its transformer, with an EMA copy, on the slots of a frozen tokenizer."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ...data.loading import Batch, BatchBuilder, Sample
from ...data.reading import ImageReader
from ...data.rng import Draws
from ...data.transforms import Normalize
from ...models.flow import flow_loss
from ...models.slot_prior import JepaSlotPrior, JepaSlotPriorConfig
from ...training.objective import Clock, Loss
from ..shared.generator import Generator, trained_copy
from ..shared.labels import numbered
from . import NOISE_DRAWS, PriorSettings
from .latent_cache import LatentCache, fixed_view, view_numbers


class Prior(Generator):
    def __init__(self, settings: PriorSettings, config: JepaSlotPriorConfig) -> None:
        super().__init__(JepaSlotPrior(config))
        self.settings, tokenizer = settings, config.tokenizer_config
        self.normalize = Normalize(tokenizer.image_mean, tokenizer.image_std)
        self.transformer = trained_copy(self.exported.transformer)
        self.batches = LabelledSlots(
            tokenizer.encoder_config.image_size,
            view_numbers(settings.views),
            config.label2id,
            settings.label_dropout,
            (NOISE_DRAWS, config.num_slots, tokenizer.slot_dim),
        )

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        if (slots := batch.get("slots")) is None:
            with torch.no_grad():
                slots = self.exported.tokenizer.encode(self.normalize(batch["images"]))[:, : self.settings.num_slots]
        conditions = self.transformer(batch["labels"], slots[:, :-1])
        # One pass of the transformer serves several draws of noise: (batch * draws * slots, ...)
        conditions, slots = (
            each.unsqueeze(1).expand(-1, NOISE_DRAWS, -1, -1).flatten(0, 2) for each in (conditions, slots)
        )
        velocity = partial(self.transformer.head, conditions)
        return Loss(flow_loss(velocity, slots, batch["noise"].flatten(0, 2), batch["times"].flatten()))

    def use_cache(self, reader: ImageReader) -> LatentCache:
        """Switch to building batches from cached slots, and return the cache."""
        self.batches = replace(self.batches, are_cached=True)
        folder = Path(str(self.settings.latent_cache)).expanduser()
        return LatentCache(folder, self.batches.views, self.batches.noise_shape[1:], reader)

    def batch_builder(self) -> BatchBuilder:
        return self.batches

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.transformer, self.exported.transformer)]

    def describe(self) -> str:
        settings = self.settings
        return (
            f"{settings.title} over {settings.num_slots} slots and {len(self.batches.numbers):,} classes; "
            f"{settings.hidden_size} wide, {settings.num_hidden_layers} deep; "
            f"head {settings.head_hidden_size} wide, {settings.head_layers} deep"
        )


@dataclass(frozen=True)
class LabelledSlots:
    image_size: int
    views: range
    numbers: dict[str, int]  # class ids by name
    label_dropout: float
    noise_shape: tuple[int, int, int]  # repeats, slots, channels
    are_cached: bool = False

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        chosen = zip(samples, (draws.uniform() * len(self.views)).astype(int).tolist(), strict=True)
        if self.are_cached:
            batch = {"slots": torch.stack([sample.image[view] for sample, view in chosen])}
        else:
            views = [fixed_view(sample.image, self.image_size, self.views[view]) for sample, view in chosen]
            batch = {"images": torch.stack(views)}
        labels = np.array(numbered(samples, self.numbers, len(self.numbers), "Shuffle it."))
        return batch | {
            "labels": torch.from_numpy(np.where(draws.uniform() < self.label_dropout, len(self.numbers), labels)),
            "noise": torch.from_numpy(draws.normal(*self.noise_shape)),
            "times": torch.from_numpy(draws.uniform(*self.noise_shape[:2])).float(),
        }
