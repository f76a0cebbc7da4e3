"""LeJEPA's networks, its loss, and its batches: several random views of each image."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, ones, zeros

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...common.global_batch import global_mean
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Drafts, Normalize, as_frames, finished, joined, patches_of
from ...training.objective import Clock, Loss, Objective, ParameterGroup
from ..shared.fixed_samples import some_frames
from ..shared.sigreg import SigReg
from . import LeJepaSettings

EPSILON = 1e-5
STILL_SHARE = 0.3


class LeJepa(Objective):
    compares_samples = True

    def __init__(self, settings: LeJepaSettings, model: ModelSettings, data: DataSettings) -> None:
        super().__init__()
        self.settings = settings
        self.views = ImageViews(settings, model)
        self.normalize = Normalize(data.image_mean, data.image_std)
        self.backbone = backbone_class(model).build(model, data)
        self.encoder = self.backbone.model
        for bias in self.backbone.output_biases():
            # Batch normalisation cancels it, so its gradient is rounding noise, which Adam would follow.
            bias.requires_grad_(False)
        self.projector = Projector(self.backbone.width, settings.projector_hidden_size, settings.projector_output_size)
        self.sigreg = SigReg(settings.projector_output_size, settings.sigreg_slices)

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        features, metrics = self.backbone.encode(self.normalize(finished(batch["global"])), batch.get("kept"))
        images = len(features) // self.settings.num_global_views
        if "local" in batch:
            features = torch.cat([features, self.backbone.encode(self.normalize(finished(batch["local"]))).values])
        if self.views.model.frame_by_frame:
            features = mostly_changes(features, self.settings.frames_per_sample(self.views.model))
        embeddings = self.projector(features).float().unflatten(0, (-1, images))  # by view

        invariance = invariance_loss(embeddings, self.settings.num_global_views)
        sigreg = self.sigreg(embeddings)
        loss = invariance.lerp(sigreg, self.settings.sigreg_weight)
        return Loss(loss, {"invariance": invariance, "sigreg": sigreg, **metrics})

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        self.sigreg.redraw(clock.step)

    def batch_builder(self) -> BatchBuilder:
        return self.views

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.encoder}

    def parameter_groups(self) -> list[ParameterGroup]:
        return [
            ParameterGroup([weight for weight in self.encoder.parameters() if weight.requires_grad]),
            ParameterGroup(self.projector.parameters(), self.settings.head_learning_rate_factor),
        ]

    def watched_layers(self) -> dict[str, nn.Module]:
        return self.backbone.end_layers()

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each sample's first view and its kept patches, for the report. LeJEPA has no target patches."""
        side, images = self.views.model.grid_size, finished(batch["global"]).chunk(self.settings.num_global_views)[0]
        nothing = torch.zeros(len(images), side * side)
        seen = nothing.scatter(1, batch["kept"][: len(images)], 1) if "kept" in batch else nothing + 1
        if images.ndim == 5:  # The other patches were never made.
            cells = images.new_zeros(len(images), side * side, *images.shape[2:])
            cells[torch.arange(len(images))[:, None], batch["kept"][: len(images)]] = images
            images = cells.unflatten(1, (side, side)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return list(zip(images, seen.view(-1, side, side), nothing.view(-1, side, side), strict=True))

    def describe(self) -> str:
        settings, model = self.settings, self.views.model
        views = f"{settings.num_global_views} views of {settings.kept_patches(model)} of the {model.cells} patches"
        if settings.num_local_views:
            views += f", and {settings.num_local_views} of {settings.local_size} px"
        return f"{settings.title}; {views}; SIGReg weighs {settings.sigreg_weight:g}"


def mostly_changes(features: Tensor, frames: int) -> Tensor:
    """Take most of each clip's mean from the `features` (clips * frames, width) of its frames.

    What stays still, such as the background, is enough to match two views of a clip, and nothing else would be learned.
    """
    clips = features.float().unflatten(0, (-1, frames))
    return (clips - (1 - STILL_SHARE) * clips.mean(dim=1, keepdim=True)).flatten(0, 1)


def invariance_loss(embeddings: Tensor, global_views: int) -> Tensor:
    """How far all `embeddings` (views, batch, width) are from the centre of their image's global views."""
    return (embeddings - embeddings[:global_views].mean(dim=0)).square().mean()


@dataclass(frozen=True)
class ImageViews:
    """Builds a batch of `Drafts` of global and local views. Every tensor has a row for each view of each image.

    Global views that lose patches are cut down to the `kept` ones, unless a blur needs their neighbours.
    A clip counts as a few of its frames, which share each view's crop, colours and kept patches.
    """

    settings: LeJepaSettings
    model: ModelSettings

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        settings, model = self.settings, self.model
        images, batch = [sample.image for sample in samples], dict[str, Any]()
        frames = settings.frames_per_sample(model)
        if model.frame_by_frame:
            images = some_frames(images, frames, draws)

        def drafts(augment: Augmentation) -> Drafts:
            view = augment.drafts(images, draws)
            return as_frames(view) if model.frame_by_frame else view

        augment = Augmentation(model.image_size, settings)
        views = [drafts(augment) for _ in range(settings.num_global_views)]
        if settings.num_local_views:
            close_up = settings.model_copy(update={"crop_scale": settings.local_crop_scale})
            augment = Augmentation(settings.local_size, close_up)
            batch["local"] = joined([drafts(augment) for _ in range(settings.num_local_views)])
        if (kept := settings.kept_patches(model)) < model.cells:
            cells = draws.uniform(settings.num_global_views, model.cells).swapaxes(0, 1).argsort()[..., :kept]
            cells = cells.repeat(frames, axis=1)
            batch["kept"] = torch.from_numpy(np.concatenate(cells))
            if not settings.gaussian_blur:
                views = [patches_of(view, own, model.patch_size) for view, own in zip(views, cells, strict=True)]
        return batch | {"global": joined(views)}


class GlobalBatchNorm(nn.Module):
    """Batch normalisation over the batch of all processes. Unlike torch's `SyncBatchNorm`, it also runs on CPUs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(ones(width))
        self.bias = nn.Parameter(zeros(width))

    def forward(self, rows: Tensor) -> Tensor:
        centred = rows.float() - global_mean(rows.float(), 0)
        return self.bias.addcmul(centred, self.weight * (global_mean(centred.square(), 0) + EPSILON).rsqrt())


class Projector(nn.Sequential):
    """The head on which the loss is taken. It absorbs the invariances, so the encoder may keep more."""

    def __init__(self, width: int, hidden_size: int, output_size: int) -> None:
        super().__init__(
            *(nn.Linear(width, hidden_size, bias=False), GlobalBatchNorm(hidden_size), nn.ReLU()),
            *(nn.Linear(hidden_size, hidden_size, bias=False), GlobalBatchNorm(hidden_size), nn.ReLU()),
            nn.Linear(hidden_size, output_size),
        )
