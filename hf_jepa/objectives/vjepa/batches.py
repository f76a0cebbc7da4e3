"""V-JEPA's batches: one view of each clip, and its masks for each group."""

from dataclasses import dataclass

import torch

from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation
from ...models.positions import Grid
from ..shared.masks.basic import MaskSampler, RandomMasks, RectangleMasks
from ..shared.masks.grown_blocks import BlockGroup, GrownBlocks
from ..shared.masks.video import InEveryFrame, ReferenceBlocks
from . import VJepaSettings


@dataclass(frozen=True)
class MaskedClips:
    augment: Augmentation
    groups: list[MaskSampler]

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        clips = self.augment([sample.image for sample in samples], draws)
        masks = [sample_masks(draws) for sample_masks in self.groups]
        return {
            "images": clips,
            "contexts": [torch.from_numpy(each.context[:, 0]) for each in masks],
            "targets": [torch.from_numpy(each.targets) for each in masks],
        }


def mask_groups(settings: VJepaSettings, grid: Grid) -> list[MaskSampler]:
    if settings.masks == "random":
        return [RandomMasks(grid[1], settings.mask_ratio, time_steps=grid[0])]
    if settings.masks == "rectangles":
        rectangles = RectangleMasks(grid[1], settings.num_targets, settings.target_scale, settings.target_aspect)
        return [InEveryFrame(grid, rectangles)]
    durations = settings.group_durations * (len(settings.group_blocks) // len(settings.group_durations))
    groups = [
        BlockGroup(grid, blocks, scale, duration, settings.target_aspect)
        for blocks, scale, duration in zip(settings.group_blocks, settings.group_scales, durations, strict=True)
    ]
    if settings.masks == "blocks":
        return [GrownBlocks(group) for group in groups]
    cuts = (settings.max_temporal_keep, settings.max_keep, settings.full_complement)
    return [ReferenceBlocks(group, *cuts) for group in groups]
