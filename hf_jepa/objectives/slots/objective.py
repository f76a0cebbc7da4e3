"""The slot tokenizer's objective: trains its slots and decoder, with an EMA copy, on a frozen encoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation, Normalize
from ...evaluation.generation.sampling import shrunk
from ...models.flow import flow_loss
from ...models.positions import resize_table
from ...models.slot_tokenizer import JepaSlotTokenizer, JepaSlotTokenizerConfig
from ...training.objective import Clock, Loss
from ..shared.generator import Generator, trained_copy
from . import SlotsSettings

NULL_SHARE = 0.1  # the fraction of samples that are decoded from no slots, which classifier-free guidance needs


@dataclass(frozen=True)
class NoisedViews:
    """Builds a batch: one view of each image, how many of its slots are kept, and the noise for the flow loss."""

    augment: Augmentation
    num_slots: int
    side: int

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        images = self.augment([sample.image for sample in samples], draws)
        kept = np.where(draws.uniform() < NULL_SHARE, 0, 1 + (draws.uniform() * self.num_slots).astype(int))
        return {
            "images": images,
            "kept": torch.from_numpy(kept),
            "noise": torch.from_numpy(draws.normal(3, self.side, self.side)),
            "times": torch.from_numpy(draws.uniform()).float(),
        }


class Slots(Generator):
    def __init__(self, settings: SlotsSettings, config: JepaSlotTokenizerConfig) -> None:
        super().__init__(JepaSlotTokenizer(config))
        self.settings = settings
        self.normalize = Normalize(config.image_mean, config.image_std)
        self.coder = trained_copy(self.exported.coder)
        augment = Augmentation(config.encoder_config.image_size, settings)
        self.views = NoisedViews(augment, config.num_slots, config.decoded_size)

    def load_predictor(self, parents: Any) -> None:
        """Take the weights of the parent's predictor, which may have been trained on another grid."""
        predictor, stored = self.exported.predictor, dict(parents.state_dict())
        side = predictor.config.grid_size
        predictor.load_state_dict(
            stored | {"position_embeddings": resize_table(stored["position_embeddings"], side, side)}
        )

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values = self.normalize(batch["images"])
        with torch.no_grad():
            features, statistics = self.exported.features(pixel_values)
        slots = self.coder.with_nulls(self.coder(features), batch["kept"].view(-1, 1, 1))
        wanted = shrunk(pixel_values, self.settings.decoded_size)
        return Loss(
            flow_loss(partial(self.coder.decoder, slots), wanted, batch["noise"], batch["times"]), {}, statistics
        )

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        self.exported.standardizer.update(statistics, clock.step)

    def batch_builder(self) -> BatchBuilder:
        return self.views

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.coder, self.exported.coder)]

    def describe(self) -> str:
        settings = self.settings
        return (
            f"{settings.num_slots} slots of {settings.slot_dim} channels over a frozen encoder; decoder "
            f"{settings.hidden_size} wide, {settings.num_hidden_layers} deep, for {settings.decoded_size} px"
        )
