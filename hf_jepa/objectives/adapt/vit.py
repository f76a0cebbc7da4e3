"""Adapting a vision transformer, which trains on a few tokens of its frozen blocks' stored output."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.settings import ModelSettings
from ...backbones.vit.backbone import VideoVit, Vit, vit_config
from ...data.loading import Batch
from ...data.settings import DataSettings
from ...models.encoder import JepaEncoder
from ...models.video_encoder import JepaVideoEncoder
from ...pretrained.model_kind import PARENT_EXTRAS, ParentExtras
from ...training.objective import Clock, Loss
from ...training.optim.ema import frozen_copy
from ...training.sharding import local_shard, whole
from . import AdaptSettings, rules
from .objective import ANCHOR_PERIOD, Adapt, cosine_distance, learns
from .stages import ClipStages, Stages

ANCHORED_PATCHES = 4  # of each sample that the anchor looks at


class AdaptVit(Adapt):
    def __init__(
        self,
        settings: AdaptSettings,
        model: ModelSettings,
        data: DataSettings,
        table_size: int | None = None,
        remainder: dict[str, Any] | None = None,
        stem_rate_factor: float = 1.0,
        depths: Sequence[float] = rules.DEPTHS,
    ) -> None:
        """The parent's position table keeps its `table_size`, so that the result also works at other resolutions.

        The targets are made from its patches at `depths`, which are shares of its blocks.
        """
        super().__init__(settings, model, data, stem_rate_factor)
        config = vit_config(model, data)
        config.image_size = table_size or model.image_size
        self.backbone = VideoVit(JepaVideoEncoder(config)) if model.is_video_model(data) else Vit(JepaEncoder(config))
        self.encoder = self.backbone.model
        self.stages = (ClipStages if self.backbone.is_video else Stages)(self.encoder, model.grid_size)
        for stage in self.backbone.frozen_stages(model):
            stage.requires_grad_(False)
        # The stages from the first that learns, as they were in the parent.
        self.first_trained = next(number for number, stage in enumerate(self.backbone.stages()) if learns(stage))
        self.original = nn.ModuleList(map(frozen_copy, self.backbone.stages()[self.first_trained :]))
        self.remainder = ParentExtras(remainder) if remainder else None  # under the name that checkpoints have

        self.depths = rules.read_depths(depths, model.num_hidden_layers)
        self.shared = self.new_targets([config.hidden_size] * (len(self.depths) + 1))

    def start_from(self, extras: ParentExtras | None) -> None:
        self.original.load_state_dict(nn.ModuleList(self.backbone.stages()[self.first_trained :]).state_dict())
        if self.remainder and extras:
            self.remainder.load_state_dict(extras.state_dict())

    def train(self, mode: bool = True) -> "AdaptVit":
        """Keep dropout out of the parent's passes, which must give the same whether they are stored or not."""
        super().train(mode)
        for stage in self._parent_stages():
            stage.eval()
        return self

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        kept, pooling = batch["kept"].flatten(0, 1), self.settings.pooling
        inputs, targets = self.inputs_and_targets(batch)
        anchored = min(ANCHORED_PATCHES, kept.shape[1]) if self.settings.anchor_weight else 0
        trained = self.backbone.stages()[self.first_trained :]
        pooled, patches = self.stages.finish(trained, inputs, kept, pooling, anchored)
        prediction = cosine_distance(pooled, targets).mean()
        if not anchored:
            return Loss(prediction)
        some = F.pad(batch["anchored"], (1, 0))  # Never empty, so that all processes run the same blocks.
        with torch.no_grad():
            _, original = self.stages.finish(list(self.original), inputs[some], kept[some], pooling, anchored)
        anchor = cosine_distance(patches[some], original)[1:].mean(dim=1).sum() * ANCHOR_PERIOD / len(pooled)
        return Loss(prediction + self.settings.anchor_weight * anchor, {"prediction": prediction, "anchor": anchor})

    @torch.no_grad()
    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        if clock.step == clock.max_steps and self.settings.parent_share:
            trained = nn.ModuleList(self.backbone.stages()[self.first_trained :])
            for weight, original in zip(trained.parameters(), self.original.parameters(), strict=True):
                local_shard(weight).lerp_(local_shard(original), self.settings.parent_share)

    def parent_features(self, pixel_values: Tensor, parent: Any) -> tuple[Tensor, list[Tensor]]:
        stages, last = self._parent_stages() if parent is None else Vit(parent).stages(), len(self.encoder.layers)
        inputs, tokens, parts = pixel_values, pixel_values, []
        for depth, tokens in enumerate(self.stages.outputs(stages[:last], pixel_values)):
            inputs = tokens if depth + 1 == self.first_trained else inputs
            if depth in self.depths:
                parts.append(self.stages.patch_mean(tokens))
        if self.first_trained > last:  # No block learns.
            [inputs] = self.stages.outputs(stages[last : last + 1], tokens)
        every_cell = torch.arange(self.stages.side**2, device=tokens.device).expand(len(tokens), -1)
        return inputs, [*parts, self.stages.finish(stages[last:], tokens, every_cell, self.settings.pooling)[0]]

    def parent_encoder(self, trained: Any) -> Any:
        parent = copy.deepcopy(trained).eval()
        original = {name: whole(tensor) for name, tensor in self.original.state_dict().items()}
        nn.ModuleList(Vit(parent).stages()[self.first_trained :]).load_state_dict(original)
        return parent

    def _parent_stages(self) -> list[nn.Module]:
        return [*self.backbone.stages()[: self.first_trained], *self.original]

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.encoder, **({PARENT_EXTRAS: self.remainder} if self.remainder else {})}

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        side, images = self.stages.side, batch["views"][:, 0]
        images = images[:, 0] if self.backbone.is_video else images
        nothing = torch.zeros(len(images), side * side)
        seen = nothing.scatter(1, batch["kept"][:, 0], 1)
        return list(zip(images, seen.view(-1, side, side), nothing.view(-1, side, side), strict=True))

    def describe(self) -> str:
        model = self.batches.model
        return f"{super().describe()}; {self.settings.kept_patches(model)} of the {model.grid_size**2} patches"
