"""I-JEPA's networks, and its batches: one view of each image, with its masks."""

from dataclasses import dataclass

import torch

from ...backbones.settings import ModelSettings
from ...backbones.vit.backbone import vit_config
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation
from ...models.encoder import JepaEncoder
from ...models.predictor import JepaPredictor, JepaPredictorConfig
from . import IJepaSettings
from .grown_blocks import BlockGroup, GrownBlocks
from .masks import MaskSampler, RandomMasks, RectangleMasks, ReferenceMasks, ScatteredMasks
from .prediction import MaskedPrediction, Task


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


@dataclass(frozen=True)
class MaskedImages:
    augment: Augmentation
    sample_masks: MaskSampler

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        images = self.augment([sample.image for sample in samples], draws)
        masks = self.sample_masks(draws)
        return {
            "images": images,
            "context": torch.from_numpy(masks.context),
            "targets": torch.from_numpy(masks.targets),
        }


def mask_sampler(settings: IJepaSettings, side: int) -> MaskSampler:
    if settings.masks == "random":
        return RandomMasks(side, settings.mask_ratio)
    if settings.masks == "scattered":
        return ScatteredMasks(side, settings.context_ratio)
    if settings.masks == "blocks":
        grid, duration = (1, side, side), (1, 1)  # An image is a clip of one frame, which every block spans.
        group = BlockGroup(grid, settings.num_targets, settings.target_scale, duration, settings.target_aspect)
        return GrownBlocks(group, settings.context_ratio)
    blocks = (settings.num_targets, settings.target_scale, settings.target_aspect)
    contexts = (settings.num_contexts, settings.allow_overlap)
    if settings.masks == "rectangles":
        return RectangleMasks(side, *blocks, *contexts)
    return ReferenceMasks(side, *blocks, *contexts, settings.context_scale, settings.min_keep)
