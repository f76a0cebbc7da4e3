"""The networks and the loss of adapting."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.remainder import REMAINDER, Remainder
from ...backbones.settings import ModelSettings
from ...backbones.vit.backbone import Vit, vit_config
from ...backbones.vit.stages import Stages
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...models.encoder import JepaEncoder
from ...training.objective import Clock, Loss, Objective, ParameterGroup
from ...training.optim.ema import frozen_copy
from ...training.sharding import whole
from . import AdaptSettings
from .targets import SharedFeatures

ANCHOR_PERIOD, ANCHORED_PATCHES = 4, 4  # The anchor looks at every fourth sample, and at this many of its patches.
STORED = torch.bfloat16


class Stored(NamedTuple):
    """What training needs of each image's views."""

    inputs: Tensor  # (images, views, ...): what the first trained stage takes
    targets: Tensor  # (images, width)


@dataclass(frozen=True)
class Batches:
    """Builds a batch from images, from their fixed views, or from their rows in the cache, whichever it is given."""

    settings: AdaptSettings
    model: ModelSettings

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        settings, images = self.settings, [sample.image for sample in samples]
        chosen = draws.uniform(settings.num_views).argsort()[:, : settings.trained_views]
        kept = draws.uniform(settings.trained_views, self.model.cells).argsort()[
            ..., : settings.kept_patches(self.model)
        ]
        batch = {"chosen": torch.from_numpy(chosen.copy()), "kept": torch.from_numpy(kept.copy())}
        places = torch.arange(len(samples)).repeat_interleave(settings.trained_views)
        batch["anchored"] = ((draws.first + places) % ANCHOR_PERIOD == 0).nonzero()[:, 0]
        if images[0].ndim == 0:
            return batch | {"rows": torch.stack(images)}
        return batch | {"views": torch.stack(images) if images[0].ndim == 4 else self.views_of(images, draws)}

    def views_of(self, images: list[Tensor], draws: Draws) -> Tensor:
        """Draw new views, as (images, views, channels, size, size)."""
        augment = Augmentation(self.model.image_size, self.settings)
        return torch.stack([augment(images, draws) for _ in range(self.settings.num_views)], dim=1)


class Adapt(Objective):
    def __init__(
        self,
        settings: AdaptSettings,
        model: ModelSettings,
        data: DataSettings,
        table_size: int | None = None,
        remainder: dict[str, Any] | None = None,
        stem_rate_factor: float = 1.0,
        depths: Sequence[float] = (1 / 2, 2 / 3, 5 / 6),  # for a checkpoint that names none
    ) -> None:
        """The parent's position table keeps its `table_size`, so that the result also works at other resolutions.

        The targets are made from its patches at `depths`, which are shares of its blocks.
        """
        super().__init__()
        self.settings, self.batches = settings, Batches(settings, model)
        self.stem_rate_factor = stem_rate_factor
        self.normalize = Normalize(data.image_mean, data.image_std)
        config = vit_config(model, data)
        config.image_size = table_size or model.image_size
        self.encoder = JepaEncoder(config)
        self.backbone, self.stages = Vit(self.encoder), Stages(self.encoder, model.grid_size)
        for stage in self.backbone.frozen_stages(model):
            stage.requires_grad_(False)
        # The stages from the first that learns, as they were in the parent.
        self.first_trained = next(number for number, stage in enumerate(self.backbone.stages()) if _learns(stage))
        self.original = nn.ModuleList(map(frozen_copy, self.backbone.stages()[self.first_trained :]))
        self.remainder = Remainder(remainder) if remainder else None

        self.depths = sorted(
            {min(round(share * model.num_hidden_layers), model.num_hidden_layers - 1) for share in depths}
        )
        self.new_bands = data.num_channels if data.num_channels > 3 else 0
        sizes = [config.hidden_size] * len(self.depths) + [2 * self.new_bands] * bool(self.new_bands)
        self.shared = SharedFeatures([*sizes, config.hidden_size], config.hidden_size)
        self.cache: Stored | None = None  # No checkpoint holds it, since a resumed run can make it again.

    def start_from(self, remainder: Remainder | None) -> None:
        """Call this once the encoder has its parent's weights."""
        self.original.load_state_dict(nn.ModuleList(self.backbone.stages()[self.first_trained :]).state_dict())
        if self.remainder and remainder:
            self.remainder.load_state_dict(remainder.state_dict())

    def train(self, mode: bool = True) -> "Adapt":
        """Keep dropout out of the parent's passes, which must give the same whether they are stored or not."""
        super().train(mode)
        for stage in self._parent_stages():
            stage.eval()
        return self

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        chosen, kept, pooling = batch["chosen"], batch["kept"].flatten(0, 1), self.settings.pooling
        if self.cache and "rows" in batch:
            stored, rows = self.cache, batch["rows"]
        else:
            inputs, features = self.parent_pass(self._parent_stages(), batch["views"])
            stored, rows = Stored(inputs, self.shared(features)), torch.arange(len(chosen), device=chosen.device)
        inputs = stored.inputs[rows.unsqueeze(1), chosen].flatten(0, 1)
        targets = stored.targets[rows].repeat_interleave(chosen.shape[1], dim=0)

        anchored = min(ANCHORED_PATCHES, kept.shape[1]) if self.settings.anchor_weight else 0
        trained = self.backbone.stages()[self.first_trained :]
        pooled, patches = self.stages.finish(trained, inputs, kept, pooling, anchored)
        prediction = _cosine_distance(pooled, targets).mean()
        if not anchored:
            return Loss(prediction)
        some = F.pad(batch["anchored"], (1, 0))  # Never empty, so that all processes run the same blocks.
        with torch.no_grad():
            _, original = self.stages.finish(list(self.original), inputs[some], kept[some], pooling, anchored)
        anchor = _cosine_distance(patches[some], original)[1:].mean(dim=1).sum() * ANCHOR_PERIOD / len(pooled)
        return Loss(prediction + self.settings.anchor_weight * anchor, {"prediction": prediction, "anchor": anchor})

    @torch.no_grad()
    def parent_pass(self, stages: list[nn.Module], views: Tensor) -> tuple[Tensor, Tensor]:
        """Run all of the parent's `stages` on `views` (images, views, channels, size, size).

        Returns the first trained stage's inputs, and the features (images, views, values) that targets are made of.
        """
        # Not by its call: FSDP2 takes it for a last norm, and hooks it so that it cannot run ahead of the objective.
        pixel_values, last = self.normalize.forward(views.flatten(0, 1)), len(self.encoder.layers)
        inputs, tokens, parts = pixel_values, pixel_values, []
        for depth, tokens in enumerate(self.stages.outputs(stages[:last], pixel_values)):
            inputs = tokens if depth + 1 == self.first_trained else inputs
            parts += [self.stages.patch_mean(tokens)] * (depth in self.depths)
        if self.first_trained > last:  # No block learns.
            [inputs] = self.stages.outputs(stages[last : last + 1], tokens)
        if self.new_bands:  # The parent cannot see these, so their brightness and contrast join the targets.
            parts += torch.std_mean(pixel_values, dim=(2, 3))
        every_cell = torch.arange(self.stages.side**2, device=views.device).expand(len(tokens), -1)
        parts.append(self.stages.finish(stages[last:], tokens, every_cell, self.settings.pooling)[0].float())
        return inputs.to(STORED).unflatten(0, views.shape[:2]), torch.cat(parts, dim=1).unflatten(0, views.shape[:2])

    def parent_encoder(self, trained: Any) -> Any:
        """Rebuild the parent from an unsharded copy of the `trained` encoder. Every process must call this."""
        parent = copy.deepcopy(trained).eval()
        original = {name: whole(tensor) for name, tensor in self.original.state_dict().items()}
        nn.ModuleList(Vit(parent).stages()[self.first_trained :]).load_state_dict(original)
        return parent

    def _parent_stages(self) -> list[nn.Module]:
        return [*self.backbone.stages()[: self.first_trained], *self.original]

    def parameter_groups(self) -> list[ParameterGroup]:
        stem = set(self.backbone.stages()[0].parameters())
        trained = (weight for weight in self.parameters() if weight.requires_grad)
        return ParameterGroup.by_factor(
            (weight, self.stem_rate_factor if weight in stem else 1.0) for weight in trained
        )

    def batch_builder(self) -> BatchBuilder:
        return self.batches

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.encoder, **({REMAINDER: self.remainder} if self.remainder else {})}

    def watched_layers(self) -> dict[str, nn.Module]:
        return self.backbone.end_layers()

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        side, images = self.stages.side, batch["views"][:, 0]
        nothing = torch.zeros(len(images), side * side)
        seen = nothing.scatter(1, batch["kept"][:, 0], 1)
        return list(zip(images, seen.view(-1, side, side), nothing.view(-1, side, side), strict=True))

    def describe(self) -> str:
        settings, model = self.settings, self.batches.model
        blocks = model.trainable_layers
        trained = "every weight" if blocks == "all" else f"the last {blocks} of {model.num_hidden_layers} blocks"
        trained += " and the first layer" * (blocks != "all" and self.first_trained == 0)
        images = f"fixed views of {settings.num_images:,} images" if settings.num_images else "new views of each image"
        patches = f"{settings.kept_patches(model)} of the {model.cells} patches"
        return f"Adapting {trained}; {settings.num_views} {images}; {patches}"


def _learns(stage: nn.Module) -> bool:
    return any(weight.requires_grad for weight in stage.parameters())


def _cosine_distance(features: Tensor, targets: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(features.float(), targets.float(), dim=-1)
