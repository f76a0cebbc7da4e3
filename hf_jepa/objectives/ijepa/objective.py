"""I-JEPA's networks, and what they are asked to predict."""

from ...backbones.settings import ModelSettings
from ...backbones.vit.backbone import vit_config
from ...data.loading import Batch, BatchBuilder
from ...data.settings import DataSettings
from ...data.transforms import Augmentation
from ...models.encoder import JepaEncoder
from ...models.predictor import JepaPredictor, JepaPredictorConfig
from ..shared.masked import MaskedPrediction, Task
from . import IJepaSettings
from .batches import MaskedImages, mask_sampler


class IJepa(MaskedPrediction):
    def __init__(self, settings: IJepaSettings, model: ModelSettings, data: DataSettings) -> None:
        encoder = JepaEncoder(vit_config(model, data))
        predictor_config = JepaPredictorConfig(
            **settings.predictor_values(model),
            grid_size=model.grid_size,
            updates_context=settings.predictor_updates_context,
        )
        super().__init__(settings, data, encoder, JepaPredictor(predictor_config), model.cells)
        self.masked_images = MaskedImages(
            Augmentation(model.image_size, settings), mask_sampler(settings, model.grid_size)
        )

    def tasks(self, batch: Batch) -> list[Task]:
        return [Task(context, batch["targets"]) for context in batch["context"].unbind(1)]

    def batch_builder(self) -> BatchBuilder:
        return self.masked_images

    def describe(self) -> str:
        method = self.describe_with(self.masked_images.sample_masks.describe())
        return method if self.predictor.config.updates_context else f"{method}; it only attends to the context"
