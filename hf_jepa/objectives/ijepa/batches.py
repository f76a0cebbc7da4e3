"""I-JEPA's batches: one view of each image, and its masks."""

from dataclasses import dataclass

import torch

from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation
from ..shared.masks.basic import MaskSampler, RandomMasks, RectangleMasks
from ..shared.masks.grown_blocks import BlockGroup, GrownBlocks
from ..shared.masks.reference import ReferenceMasks
from . import IJepaSettings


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
    if settings.masks == "blocks":
        group = BlockGroup((1, side, side), settings.num_targets, settings.target_scale, (1, 1), settings.target_aspect)
        return GrownBlocks(group, settings.context_ratio)
    blocks = (settings.num_targets, settings.target_scale, settings.target_aspect)
    contexts = (settings.num_contexts, settings.allow_overlap)
    if settings.masks == "rectangles":
        return RectangleMasks(side, *blocks, *contexts)
    return ReferenceMasks(side, *blocks, *contexts, settings.context_scale, settings.min_keep)
