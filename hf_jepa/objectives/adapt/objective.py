"""What adapting is for any encoder: its batches, its targets and its cache."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.backbone import TrainableBackbone
from ...backbones.settings import ModelSettings
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...training.objective import Objective, ParameterGroup
from ..shared.fixed_samples import drawn_frames
from . import AdaptSettings
from .shared_directions import shared_directions

ANCHOR_PERIOD = 4  # The anchor looks at every fourth sample.
STORED = torch.bfloat16
TINY = 1e-12  # for images that are all alike


class Stored(NamedTuple):
    """What training needs of each image's views."""

    inputs: Tensor  # (images, views, ...): what the first trained stage takes
    targets: Tensor  # (images, width)


@dataclass(frozen=True)
class Batches:
    """Builds a batch from images, from their fixed views, or from their rows in the cache, whichever it is given."""

    settings: AdaptSettings
    model: ModelSettings
    sample_axes: int  # of the pixels of what the encoder takes: 3 for an image or a frame, 4 for a clip

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        settings, images = self.settings, [sample.image for sample in samples]
        if self.model.frame_by_frame:
            images = self._one_frame_of_each(images, draws)
        chosen = draws.uniform(settings.num_views).argsort()[:, : settings.trained_views]
        kept = draws.uniform(settings.trained_views, self.model.grid_size**2).argsort()[
            ..., : settings.kept_patches(self.model)
        ]
        batch = {"chosen": torch.from_numpy(chosen.copy()), "kept": torch.from_numpy(kept.copy())}
        places = torch.arange(len(samples)).repeat_interleave(settings.trained_views)
        batch["anchored"] = ((draws.first + places) % ANCHOR_PERIOD == 0).nonzero()[:, 0]
        if images[0].ndim == 0:
            return batch | {"rows": torch.stack(images)}
        return batch | {
            "views": torch.stack(images) if images[0].ndim > self.sample_axes else self.views_of(images, draws)
        }

    def _one_frame_of_each(self, clips: list[Tensor], draws: Draws) -> list[Tensor]:
        """The cache has a row for every frame, so from here on a frame is an image like any other."""
        count = self.model.num_frames
        pairs = zip(clips, drawn_frames(count, 1, draws)[:, 0].tolist(), strict=True)
        return [clip[..., frame, :, :, :] if clip.ndim else clip * count + frame for clip, frame in pairs]

    def views_of(self, images: list[Tensor], draws: Draws) -> Tensor:
        """Draw new views, as (images, views, ...)."""
        augment = Augmentation(self.model.image_size, self.settings)
        views = [augment(images, draws) for _ in range(self.settings.num_views)]
        if self.settings.quarter_turns:  # In order, so that four views of an image show it every way up.
            views = [view.rot90(number, (-2, -1)) for number, view in enumerate(views)]
        return torch.stack(views, dim=1)


class SharedFeatures(nn.Module):
    """A linear map from an image's features at several depths to a unit vector. It is fitted once, in closed form."""

    mean: Tensor
    matrix: Tensor

    def __init__(
        self, sizes: list[int], width: int, neighbours: int = 0, own_weight: float = 0.0, are_clips: bool = False
    ) -> None:
        """`sizes` are the widths of the parts that make up the features. The last part is the encoder's own output.

        That joins each target with `own_weight`, since the map alone plays down what only the parent's last blocks
        know, such as kinds of object. In clips it also plays down what stays still, so their output is not centred.
        """
        super().__init__()
        self.sizes, self.neighbours, self.own_weight, self.are_clips = sizes, neighbours, own_weight, are_clips
        self.register_buffer("mean", torch.zeros(sum(sizes)))
        self.register_buffer("matrix", torch.zeros(sum(sizes), width))

    @property
    def is_fitted(self) -> bool:
        return bool(self.matrix.any())

    def forward(self, features: Tensor) -> Tensor:
        """Turn `features` (images, views, sum of sizes) into targets (images, width)."""
        with torch.autocast(features.device.type, enabled=False):
            targets = _mean_direction((features - self.mean) @ self.matrix)
            if not self.own_weight:
                return targets
            output = features if self.are_clips else features - self.mean
            return F.normalize(targets + self.own_weight * _mean_direction(output[..., -self.sizes[-1] :]), dim=-1)

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Fit the map to `features` (images, views, sum of sizes), or (clips, views, steps, sum of sizes)."""
        features, width = features.cpu().double(), self.matrix.shape[1]
        mean = features.flatten(0, -2).mean(dim=0)
        centred = features - mean
        # Every part gets the same variance in all.
        scale = torch.cat(
            [
                (part.square().sum(-1).mean() + TINY).rsqrt().expand(part.shape[-1])
                for part in centred.split(self.sizes, -1)
            ]
        )
        matrix = scale[:, None] * shared_directions(centred * scale, self.neighbours)[:, -width:]
        # Any rotation is as good a target, so take the nearest to what the encoder already gives.
        targets, outputs = (F.normalize(each.flatten(0, -2)) for each in (centred @ matrix, centred[..., -width:]))
        left, _, right = torch.linalg.svd(targets.T @ outputs)
        self.mean.copy_(mean)
        self.matrix.copy_(matrix @ left @ right)


class Adapt(Objective):
    encoder: Any
    backbone: TrainableBackbone
    shared: SharedFeatures
    first_trained = 0  # the stage whose inputs are stored

    def __init__(
        self, settings: AdaptSettings, model: ModelSettings, data: DataSettings, stem_rate_factor: float
    ) -> None:
        super().__init__()
        self.settings, self.batches = settings, Batches(settings, model, 4 if model.is_video_model(data) else 3)
        self.stem_rate_factor = stem_rate_factor
        self.normalize = Normalize(data.image_mean, data.image_std)
        self.new_bands = data.num_channels if data.num_channels > 3 else 0
        self.cache: Stored | None = None  # No checkpoint holds it, since a resumed run can make it again.

    @abstractmethod
    def start_from(self, extras: Any) -> None:
        """Call this once the encoder has its parent's weights. `extras` is what else the parent's class holds."""

    @abstractmethod
    def parent_encoder(self, trained: Any) -> Any:
        """Rebuild the parent from an unsharded copy of the `trained` encoder. Every process must call this."""

    @abstractmethod
    def parent_features(self, pixel_values: Tensor, parent: Any) -> tuple[Tensor, list[Tensor]]:
        """Return the inputs of `first_trained`, and pooled features at several depths. The last is the output."""

    def new_targets(self, widths: list[int]) -> SharedFeatures:
        """`widths` are those of the `parent_features`."""
        sizes = [*widths[:-1], *([2 * self.new_bands] if self.new_bands else []), widths[-1]]
        if self.batches.model.num_frames > 1:
            return SharedFeatures(sizes, widths[-1], own_weight=1.0, are_clips=True)
        return SharedFeatures(sizes, widths[-1], self.settings.num_neighbours, self.settings.parent_weight)

    @torch.no_grad()
    def parent_pass(self, views: Tensor, parent: Any = None) -> tuple[Tensor, Tensor]:
        """Run the parent on `views` (images, views, channels, size, size). Outside `forward`, give a `parent_encoder`.

        Returns the first trained stage's inputs, and the features (images, views, values) that targets are made of.
        """
        # Not by its call: FSDP2 takes it for a last norm, and hooks it so that it cannot run ahead of the objective.
        pixel_values = self.normalize.forward(views.flatten(0, 1))
        inputs, (*parts, output) = self.parent_features(pixel_values, parent)
        if self.new_bands:  # The parent cannot see these, so their brightness and contrast join the targets.
            parts += torch.std_mean(pixel_values, dim=(2, 3))
        features = torch.cat([part.float() for part in (*parts, output)], dim=-1)
        return inputs.to(STORED).unflatten(0, views.shape[:2]), features.unflatten(0, views.shape[:2])

    def inputs_and_targets(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Both have a row for each view that is trained on."""
        chosen = batch["chosen"]
        if self.cache and "rows" in batch:
            stored, rows = self.cache, batch["rows"]
        else:
            inputs, features = self.parent_pass(batch["views"])
            stored, rows = Stored(inputs, self.shared(features)), torch.arange(len(chosen), device=chosen.device)
        inputs = stored.inputs[rows.unsqueeze(1), chosen].flatten(0, 1)
        return inputs, stored.targets[rows].repeat_interleave(chosen.shape[1], dim=0)

    def parameter_groups(self) -> list[ParameterGroup]:
        stem = set(self.backbone.stages()[0].parameters())
        trained = (weight for weight in self.parameters() if weight.requires_grad)
        return ParameterGroup.by_factor(
            (weight, self.stem_rate_factor if weight in stem else 1.0) for weight in trained
        )

    def batch_builder(self) -> BatchBuilder:
        return self.batches

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.encoder}

    def watched_layers(self) -> dict[str, nn.Module]:
        return self.backbone.end_layers()

    def describe(self) -> str:
        settings, model = self.settings, self.batches.model
        blocks = model.trainable_layers
        trained = "every weight" if blocks == "all" else f"the last {blocks} of {model.num_hidden_layers} blocks"
        if blocks != "all" and learns(self.backbone.stages()[0]):
            trained += " and the first layer"
        noun = "image" if model.num_frames == 1 else "clip"
        images = (
            f"fixed views of {settings.num_images:,} {noun}s" if settings.num_images else f"new views of each {noun}"
        )
        turned = ", turned every way up" if settings.quarter_turns else ""
        return f"Adapting {trained}; {settings.num_views} {images}{turned}"


def learns(stage: nn.Module) -> bool:
    return any(weight.requires_grad for weight in stage.parameters())


def cosine_distance(features: Tensor, targets: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(features.float(), targets.float(), dim=-1)


def _mean_direction(features: Tensor) -> Tensor:
    """The unit vector that the views (images, views, ..., width) of each image agree on."""
    return F.normalize(F.normalize(features, dim=-1).mean(dim=1), dim=-1)
