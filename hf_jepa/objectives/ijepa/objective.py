"""I-JEPA's networks and loss."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...data.loading import Batch, BatchBuilder
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...models.encoder import JepaEncoder
from ...models.predictor import JepaPredictor, JepaPredictorConfig
from ...models.transformer import take_tokens
from ...training.ema import frozen_copy
from ...training.objective import Clock, Loss, Objective
from ..model_settings import ModelSettings
from .batches import MaskedImages, mask_sampler
from .settings import IJepaSettings
from .standardizer import TargetStandardizer

DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "smooth_l1": F.smooth_l1_loss,
    "l1": F.l1_loss,
    "l2": F.mse_loss,
}


class IJepa(Objective):
    def __init__(self, settings: IJepaSettings, model: ModelSettings, data: DataSettings) -> None:
        super().__init__()
        self.settings = settings
        self.masked_images = MaskedImages(
            Augmentation(model.image_size, settings), mask_sampler(settings, model.grid_size)
        )
        self.normalize = Normalize(data.image_mean, data.image_std)
        self.encoder = JepaEncoder(model.encoder_config(channels=len(data.image_mean)))
        self.target_encoder = frozen_copy(self.encoder)
        self.predictor = JepaPredictor(
            JepaPredictorConfig(
                hidden_size=settings.predictor_hidden_size,
                num_hidden_layers=settings.predictor_num_hidden_layers,
                num_attention_heads=settings.predictor_num_attention_heads,
                intermediate_size=4 * settings.predictor_hidden_size,
                encoder_hidden_size=model.hidden_size,
                grid_size=model.grid_size,
            )
        )
        self.standardizer = (
            TargetStandardizer(model.grid_size**2, model.hidden_size) if settings.standardize_targets else None
        )

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values = self.normalize(batch["images"])
        contexts = batch["context"]  # (batch, contexts, kept)
        targets = batch["targets"]  # (batch, blocks, cells)

        with torch.no_grad():
            features, statistics = self._standardized(self.target_encoder(pixel_values).last_hidden_state)
            wanted = take_tokens(features, targets)  # (batch, blocks, cells, width)

        distance = DISTANCES[self.settings.loss]
        losses = [distance(self.predict(pixel_values, kept, targets).float(), wanted) for kept in contexts.unbind(1)]
        sizes = {"context_tokens": contexts.shape[-1], "target_tokens": targets.shape[-1]}
        return Loss(torch.stack(losses).mean(), sizes, statistics)

    def predict(self, pixel_values: Tensor, kept: Tensor, targets: Tensor) -> Tensor:
        return self.predictor(self.encoder(pixel_values, keep=kept).last_hidden_state, kept, targets)

    def _standardized(self, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = F.layer_norm(tokens.float(), tokens.shape[-1:])
        return self.standardizer(features) if self.standardizer else (features, {})

    def targets_of(self, tokens: Tensor) -> Tensor:
        return self._standardized(tokens)[0]

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        side = self.encoder.config.grid_size
        seen, predicted = (
            torch.zeros(len(cells), side**2).scatter(1, cells.flatten(1), 1).view(-1, side, side)
            for cells in (batch["context"][:, :1], batch["targets"])
        )
        return list(zip(batch["images"], seen, predicted, strict=True))

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        if self.standardizer:
            self.standardizer.update(statistics, clock.step)

    def batch_builder(self) -> BatchBuilder:
        return self.masked_images

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.encoder, self.target_encoder)]

    def exports(self) -> dict[str, nn.Module]:
        return {
            "": self.target_encoder if self.settings.export == "ema" else self.encoder,
            "predictor": self.predictor,
        }

    def watched_layers(self) -> dict[str, nn.Module]:
        return {"first_layer": self.encoder.layers[0], "last_layer": self.encoder.layers[-1]}

    def describe(self) -> str:
        predictor = f"{self.settings.predictor_hidden_size} wide, {self.settings.predictor_num_hidden_layers} deep"
        return f"I-JEPA; {self.masked_images.sample_masks.describe()}; predictor {predictor}"
