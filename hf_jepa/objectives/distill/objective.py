"""The networks and the loss of distillation, and the teacher's one pass over the images."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...common.errors import NotFinite
from ...data.augmentation_settings import AugmentationSettings
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.reading import ImageReader
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.table import Item, SampleTable
from ...data.transforms import Augmentation, Normalize, crop_boxes, evaluation_view
from ...models.time_pooling import by_frame
from ...pretrained.teacher import Teacher, pooled_and_grid
from ...training.objective import Clock, Loss, Objective, ParameterGroup
from ...training.settings import TrainingSettings
from ..shared.fixed_samples import central_square, drawn_frames, fixed_samples, with_more_frames
from ..shared.frozen_pass import FrozenPass, RowReader
from . import DistillSettings

STORED = torch.bfloat16
TINY = 1e-12  # for images that are all alike
LEAST_MOTION = 0.1  # as a share of the whole spread, so that the noise in still clips is not magnified
MEASURED_IMAGES = 512  # from which the mean and the spread of the teacher's features are taken
IMAGES_AT_ONCE = 8  # on a CPU, whose caches hold no more; a GPU takes 16 times as many


class Stored(NamedTuple):
    """The central square of each image, with the teacher's features of it. Clips have an axis of frames second."""

    images: Tensor  # (images, channels, size, size)
    pooled: Tensor  # (images, width)
    grids: Tensor  # (images, width, rows, columns)


@dataclass(frozen=True)
class Batches:
    """Builds a batch of new views for both networks or, from rows of the cache, of crops for the student."""

    settings: AugmentationSettings  # not the method's own, which hold the teacher
    view_size: int
    stored_size: int
    stored_frames: int = 1
    trained_frames: int = 0  # of each clip; 0 for images

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        images = [sample.image for sample in samples]
        if images[0].ndim:
            batch, frames = {"views": Augmentation(self.view_size, self.settings)(images, draws)}, len(images[0])
        else:
            batch, frames = {"rows": torch.stack(images), "crops": self.crops(draws)}, self.stored_frames
        if self.trained_frames:
            batch["frames"] = torch.from_numpy(drawn_frames(frames, self.trained_frames, draws))
        return batch

    def crops(self, draws: Draws) -> Tensor:
        """Draw crops and flips as the matrices (batch, 2, 3) that `affine_grid` takes."""
        boxes = crop_boxes([(self.stored_size, self.stored_size)] * draws.size, self.settings.crop_scale, draws)
        top, left, rows, columns = boxes.T / self.stored_size
        mirror = np.where(self.settings.horizontal_flip & (draws.uniform() < 0.5), -1, 1)
        across, down = (mirror * columns, 0 * left, 2 * left + columns - 1), (0 * top, rows, 2 * top + rows - 1)
        return torch.from_numpy(np.array([across, down], dtype=np.float32).transpose(2, 0, 1).copy())


class Head(nn.Module):
    """Maps the student's features to the teacher's, and gives the share of their variance that is not explained."""

    mean: Tensor
    std: Tensor  # one number for all channels, so that weak ones stay weak

    def __init__(self, width: int, teacher_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, teacher_width)
        self.register_buffer("mean", torch.zeros(teacher_width))
        self.register_buffer("std", torch.ones(()))

    def fit(self, targets: Tensor) -> None:
        """Measure the teacher's features, `targets` (..., width)."""
        variance, mean = torch.var_mean(targets.flatten(0, -2).cpu().double(), dim=0, correction=0)
        self.mean.copy_(mean)
        self.std.copy_((variance.mean() + TINY).sqrt())

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.linear(features).float(), (targets.float() - self.mean) / self.std)


class ClipHead(Head):
    """Takes (clips, frames, width). What changes within a clip counts as much as all else, however slight it is."""

    motion_std: Tensor

    def __init__(self, width: int, teacher_width: int) -> None:
        super().__init__(width, teacher_width)
        self.register_buffer("motion_std", torch.ones(()))

    def fit(self, targets: Tensor) -> None:
        super().fit(targets)
        changes = targets.cpu().double().var(dim=1).mean()
        self.motion_std.copy_((changes + (LEAST_MOTION * self.std.cpu()).square()).sqrt())

    def forward(self, features: Tensor, targets: Tensor) -> Tensor:
        errors = self.linear(features).float() - (targets.float() - self.mean) / self.std
        return (errors.square().mean() + errors.var(dim=1).mean() * (self.std / self.motion_std).square()) / 2


class Distill(Objective):
    def __init__(self, settings: DistillSettings, model: ModelSettings, data: DataSettings, teacher: Teacher) -> None:
        super().__init__()
        self.settings, self.teacher, self.image_size = settings, teacher, model.image_size
        views = settings.for_workers()
        self.is_video = data.is_video
        frames = settings.stored_frames(model), settings.frames_per_sample(model) if self.is_video else 0
        self.batches = Batches(views, settings.view_size(model, teacher), settings.stored_size(model), *frames)
        self.pooling = f"{model.own_pooling}+dense"
        self.stored_grid = settings.stored_grid(model)
        self.normalize, self.teacher_pixels = Normalize(data.image_mean, data.image_std), teacher.pixel_map(data)
        self.backbone = backbone_class(model).build(model, data)
        self.encoder = self.backbone.model
        self.pooled_head = (ClipHead if self.is_video else Head)(self.backbone.width, teacher.width)
        self.patch_head = Head(self.backbone.width, teacher.width) if settings.patch_weight else None
        self.cache: Stored | None = None  # No checkpoint holds it, since a resumed run can make it again.

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        crops = batch.get("crops")
        if self.cache and "rows" in batch:
            stored, rows = self.cache, batch["rows"]
        else:
            stored = Stored(_resized(batch["views"], self.image_size), *self._teach(batch["views"]))
            rows = torch.arange(len(stored.images), device=stored.images.device)
        if self.is_video:
            images, pooled, grids = (tensor[rows[:, None], batch["frames"]] for tensor in stored)
            images, grids = images.flatten(0, 1), grids.flatten(0, 1)
            crops = None if crops is None else crops.repeat_interleave(pooled.shape[1], dim=0)
        else:
            images, pooled, grids = (tensor[rows] for tensor in stored)
        pixel_values = self.normalize(images)
        if crops is not None:
            pixel_values = _cropped(pixel_values, crops, self.image_size)
        vector, grid = pooled_and_grid(self.backbone.features(pixel_values, self.pooling))
        pooled_loss = self.pooled_head(vector.unflatten(0, pooled.shape[:-1]), pooled)
        if not self.patch_head:
            return Loss(pooled_loss)
        side = grid.shape[-1]
        grids = _resized_grid(grids, side) if crops is None else _cropped(grids.float(), crops, side)
        patch_loss = self.patch_head(grid.movedim(1, -1), grids.movedim(1, -1))
        return Loss(pooled_loss + self.settings.patch_weight * patch_loss, {"pooled": pooled_loss, "patch": patch_loss})

    def _teach(self, views: Tensor) -> tuple[Tensor, Tensor]:
        views = _resized(views, self.teacher.image_size)
        return self.teacher.features(
            by_frame(self.teacher_pixels, views) if self.is_video else self.teacher_pixels(views)
        )

    def to_store(self, views: Tensor) -> Stored:
        pooled, grids = self._teach(views)
        grids = _resized_grid(grids, min(self.stored_grid, grids.shape[-1]))
        return Stored(_resized(views, self.batches.stored_size), pooled, grids.to(STORED))

    def batch_builder(self) -> BatchBuilder:
        return self.batches

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.encoder}

    def heads(self) -> list[Head]:
        return [head for head in (self.pooled_head, self.patch_head) if head]

    def parameter_groups(self) -> list[ParameterGroup]:
        return [
            ParameterGroup([weight for weight in self.encoder.parameters() if weight.requires_grad]),
            ParameterGroup(nn.ModuleList(self.heads()).parameters(), self.settings.head_learning_rate_factor),
        ]

    def watched_layers(self) -> dict[str, nn.Module]:
        return self.backbone.end_layers()

    def describe(self) -> str:
        count = self.settings.num_images
        seen = (
            f"each of {count:,} {'clips' if self.is_video else 'images'} once"
            if count
            else "the student's view at each step"
        )
        return f"Distilling {self.teacher.name}, which sees {seen}, at {self.teacher.image_size} px"


def _resized(images: Tensor, size: int) -> Tensor:
    return TF.resize(images, [size, size], TF.InterpolationMode.BICUBIC)


def _resized_grid(grids: Tensor, side: int) -> Tensor:
    resized = F.interpolate(grids.flatten(0, -4).float(), side, mode="bilinear", antialias=True)
    return resized.unflatten(0, grids.shape[:-3])


def _cropped(maps: Tensor, crops: Tensor, size: int) -> Tensor:
    """Take the same `crops` from images or from grids of features (batch, channels, rows, columns)."""
    with torch.autocast(maps.device.type, enabled=False):
        places = F.affine_grid(crops, [len(maps), 1, size, size], align_corners=False)
        return F.grid_sample(maps, places, padding_mode="border", align_corners=False)


class TargetStore:
    """Runs the teacher, to measure its features and, if the run has fixed images, to store them."""

    def __init__(
        self, objective: Distill, reader: ImageReader, images: SampleTable, training: TrainingSettings
    ) -> None:
        self.objective, self.training, count = objective, training, objective.settings.num_images
        self.measured = math.ceil(MEASURED_IMAGES / max(1, objective.batches.trained_frames))
        self.chosen = fixed_samples(images, reader, training.seed, count or self.measured)
        self.subset = self.chosen if count else None
        rows = {item.name: row for row, item in enumerate(self.chosen.items())}
        self.rows = RowReader(reader.settings, reader.image_size, rows, "the images and the teacher's features")
        self.reader = self.rows if count and training.max_steps else reader
        if objective.is_video:
            reader = with_more_frames(reader, objective.batches.stored_frames)
        self.read_square = partial(_central_square, reader, objective.batches.view_size)

    def fill(self, model: Any, images: SampleTable, workers: int) -> float:
        objective, device = self.objective, PartialState().device
        is_measured = bool(objective.pooled_head.mean.any())
        if not self.training.max_steps or (is_measured and not self.subset):
            return 0.0
        teacher = FrozenPass(self.chosen, self.read_square, self.training, self.rows.unreadable, "Teacher")
        batch_size = math.ceil(IMAGES_AT_ONCE * (16 if device.type == "cuda" else 1) / objective.batches.stored_frames)
        outputs = teacher.run(objective.to_store, [device] * 3, len(self.chosen), batch_size)
        stored = Stored(*outputs.tensors)
        if not math.isfinite(stored.pooled.sum()):
            raise NotFinite(f"The features of {objective.teacher.name} are not finite. Look for huge values in images.")
        if not is_measured:
            self._measure(Stored(*(tensor[outputs.rows[: self.measured]] for tensor in stored)))
        if self.subset:
            objective.cache = stored
            self.rows.gigabytes.append(sum(tensor.nbytes for tensor in stored) / 1e9)
        return outputs.skipped_seconds

    def _measure(self, stored: Stored) -> None:
        for head, targets in zip(self.objective.heads(), (stored.pooled, stored.grids.movedim(-3, -1)), strict=False):
            head.fit(targets)


def _central_square(reader: ImageReader, size: int, item: Item) -> Tensor:
    return (central_square if reader.settings.is_video else evaluation_view)(reader.read(item), size)
