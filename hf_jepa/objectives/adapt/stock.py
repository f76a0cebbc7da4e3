"""Adapting a ResNet, a ConvNeXt or a timm model. These cannot drop patches, so they train on whole views."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...backbones.stock.backbone import StockBackbone
from ...data.loading import Batch
from ...data.settings import DataSettings
from ...training.objective import Clock, Loss
from ...training.optim.ema import frozen_copy
from ...training.sharding import whole_model
from . import AdaptSettings, rules
from .objective import Adapt, cosine_distance


class AdaptStock(Adapt):
    backbone: StockBackbone

    def __init__(
        self,
        settings: AdaptSettings,
        model: ModelSettings,
        data: DataSettings,
        stem_rate_factor: float,
        depths: Sequence[float],
    ) -> None:
        """The targets are made from the parent's grids at `depths`, which are shares of its stages."""
        super().__init__(settings, model, data, stem_rate_factor)
        self.depth_shares = depths
        family = backbone_class(model)
        assert issubclass(family, StockBackbone)
        self.backbone = family.build(model, data)
        self.encoder, self.original = self.backbone.model, frozen_copy(self.backbone.model)
        _, features = self.parent_features(torch.zeros(1, data.num_channels, model.image_size, model.image_size), None)
        self.shared = self.new_targets([each.shape[1] for each in features])

    def start_from(self, extras: Any) -> None:
        self.original.load_state_dict(self.encoder.state_dict())

    def train(self, mode: bool = True) -> "AdaptStock":
        super().train(mode)
        self.original.eval()
        return self

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values, targets = self.inputs_and_targets(batch)
        pooled = self.backbone.features(pixel_values.float(), self.settings.pooling)
        # The targets are centred, which features that come from a ReLU cannot be.
        return Loss(cosine_distance(pooled - self.shared.mean[-pooled.shape[1] :], targets).mean())

    def parent_features(self, pixel_values: Tensor, parent: Any) -> tuple[Tensor, list[Tensor]]:
        backbone = type(self.backbone)(self.original if parent is None else parent)
        grids, pooled = backbone.intermediate_features(pixel_values, self.settings.pooling)
        depths = rules.read_depths(self.depth_shares, len(grids))
        return pixel_values, [*(grids[depth].float().mean(dim=(2, 3)) for depth in depths), pooled]

    def parent_encoder(self, trained: Any) -> Any:
        return whole_model(self.original)
