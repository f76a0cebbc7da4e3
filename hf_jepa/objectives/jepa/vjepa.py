"""V-JEPA's networks, and its batches: one view of each clip, with its masks for each group."""

from dataclasses import dataclass

import numpy as np
import torch

from ...backbones.settings import ModelSettings
from ...backbones.vit.backbone import vit_config
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation
from ...models.positions import Grid
from ...models.video_encoder import JepaVideoEncoder
from ...models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
from . import VJepaSettings
from .grown_blocks import BlockGroup, GrownBlocks, through_time
from .masks import Masks, MaskSampler, RandomMasks, RectangleMasks
from .prediction import MaskedPrediction, Task

AS_IN_THE_ENCODER = ("image_size", "patch_size", "num_frames", "tubelet_size", "factorized", "scale_init_by_depth")
MAX_REDRAWS = 20


class VJepa(MaskedPrediction):
    def __init__(self, settings: VJepaSettings, model: ModelSettings, data: DataSettings) -> None:
        encoder = JepaVideoEncoder(vit_config(model, data))
        predictor_config = JepaVideoPredictorConfig(
            **settings.predictor_values(model),
            **{key: getattr(model, key) for key in AS_IN_THE_ENCODER},
            layer_norm_eps=model.layer_norm_eps,
            positions=_predictor_positions(settings, model),
            num_mask_tokens=settings.num_mask_tokens,
            mask_token_per_group=settings.mask_token_per_group,
        )
        super().__init__(settings, data, encoder, JepaVideoPredictor(predictor_config), model.cells)
        self.masked_clips = MaskedClips(Augmentation(model.image_size, settings), mask_groups(settings, model.grid))

    def tasks(self, batch: Batch) -> list[Task]:
        per_group = self.predictor.config.mask_token_per_group
        return [
            Task(context, targets, {"mask_token": group if per_group else 0})
            for group, (context, targets) in enumerate(zip(batch["contexts"], batch["targets"], strict=True))
        ]

    def batch_builder(self) -> BatchBuilder:
        return self.masked_clips

    def describe(self) -> str:
        return self.describe_with("; ".join(group.describe() for group in self.masked_clips.groups))


def _predictor_positions(settings: VJepaSettings, model: ModelSettings) -> str:
    """Choose the predictor's position encoding.

    A 2D table alone would not tell the predictor when a target is, and rotary positions reach only attention.
    """
    if model.factorized:
        return model.positions
    if settings.predictor_mixer == "same" and not model.only_attends:
        return "sincos"
    return "paired_rope" if model.positions == "image" else model.positions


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


@dataclass(frozen=True)
class ReferenceBlocks:
    """V-JEPA's published sampler. It truncates index lists to the device batch's shortest, which drops late frames."""

    group: BlockGroup
    max_temporal_keep: float = 1.0
    max_keep: int | None = None
    full_complement: bool = False

    def __call__(self, draws: Draws) -> Masks:
        size = self.group.block_size(draws.per_batch().random(3))
        hidden = [self.hidden_cells(size, random) for random in draws.per_sample()]
        contexts = _cut([np.flatnonzero(~each)[: self.max_keep] for each in hidden])
        if self.full_complement:
            targets = np.stack([np.setdiff1d(np.arange(hidden[0].size), context) for context in contexts])
        else:
            targets = _cut([np.flatnonzero(each) for each in hidden])
        return Masks(contexts[:, None], targets[:, None])

    def hidden_cells(self, size: np.ndarray, random: np.random.Generator) -> np.ndarray:
        grid = self.group.grid
        for _ in range(MAX_REDRAWS):
            hidden = np.zeros(grid, dtype=bool)
            for corner in random.integers(np.array(grid) - size + 1, size=(self.group.blocks, 3)):
                hidden[tuple(map(slice, corner, corner + size))] = True
            hidden[max(1, int(grid[0] * self.max_temporal_keep)) :] = True
            if not hidden.all():
                return hidden
        # On a small grid the blocks may always cover everything, where the original would draw for ever.
        hidden[0, random.integers(grid[1]), random.integers(grid[2])] = False
        return hidden

    def describe(self) -> str:
        return f"{self.group.blocks} blocks by the reference sampler"


@dataclass(frozen=True)
class InEveryFrame:
    grid: Grid
    in_one_frame: MaskSampler

    def __call__(self, draws: Draws) -> Masks:
        return through_time(self.in_one_frame(draws), self.grid)

    def describe(self) -> str:
        return f"in every frame, {self.in_one_frame.describe()}"


def _cut(lists: list[np.ndarray]) -> np.ndarray:
    shortest = min(map(len, lists))
    return np.stack([cells[:shortest] for cells in lists])
