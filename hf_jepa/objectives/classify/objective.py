"""A classifier, its loss, and its scores on held-out samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.kinds import trained_backbone
from ...backbones.settings import ModelSettings
from ...data.image_set import UNLABELLED
from ...data.loading import Batch, BatchBuilder
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...training.objective import Clock, HeldOut, Loss, Objective, ParameterGroup
from ...training.optim.ema import frozen_copy
from . import ClassifySettings
from .batches import LabelledViews
from .mixup import Mixup


class Classify(Objective):
    def __init__(self, settings: ClassifySettings, model: ModelSettings, data: DataSettings) -> None:
        super().__init__()
        self.settings = settings
        self.normalize = Normalize(data.image_mean, data.image_std)
        numbers = settings.class_numbers
        self.views = LabelledViews(
            Augmentation(model.image_size, settings), settings.randaugment_ops, settings.randaugment_magnitude, numbers
        )
        head: dict[str, Any] = {"id2label": dict(enumerate(settings.classes)), "label2id": numbers}
        head |= {"pre_logits": settings.pre_logits, "head_bias": settings.head_bias}
        if settings.label_loss == "sigmoid":
            head["problem_type"] = "multi_label_classification"  # so that the pipelines apply a sigmoid too
        self.model = model.backbone.build_classifier(model, data, head)
        self.backbone = trained_backbone(self.model)
        self.average = frozen_copy(self.model) if settings.ema else None
        self.mixup = Mixup(settings.mixup_alpha) if settings.mixup_alpha else None
        self.may_lack_labels = data.streaming

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values, labels = self.normalize(batch["images"]), batch["labels"]
        has_label = (labels != UNLABELLED).float()
        targets = self._one_hot(labels)
        targets = targets.lerp(targets.mean(dim=1, keepdim=True), self.settings.label_smoothing)
        if self.mixup:
            pixel_values, targets = self.mixup(pixel_values), self.mixup(targets)
            has_label = has_label * has_label.roll(1)
        logits, own_metrics = self.backbone.classify(self.model, pixel_values)
        metrics = {"train_accuracy": (logits.argmax(dim=1) == labels).float().mean()}
        if self.may_lack_labels:
            metrics["unlabelled_share"] = 1 - has_label.mean()
        loss = (self._losses(logits, targets) * has_label).mean()
        return Loss(loss, metrics | own_metrics)

    def _one_hot(self, labels: Tensor) -> Tensor:
        return (labels[:, None] == torch.arange(len(self.views.numbers), device=labels.device)).float()

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each sample, as (batch,)."""
        if self.settings.label_loss == "softmax":
            return F.cross_entropy(logits.float(), targets, reduction="none")
        return F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none").sum(dim=1)

    def scores(self, model: nn.Module, held_out: HeldOut) -> Mapping[str, float | Tensor]:
        """Compute held-out accuracy and loss. A class unseen in training counts as a miss, and is not in the loss."""
        logits = held_out.outputs(lambda pixel_values: model(pixel_values).logits)
        labels = torch.tensor([self.views.numbers.get(str(label), UNLABELLED) for label in held_out.labels])
        ranked = logits.argsort(dim=1, descending=True, stable=True)
        scores = {
            "accuracy": ranked[:, 0] == labels,
            "validation_loss": self._losses(logits, self._one_hot(labels))[labels != UNLABELLED].mean(),
        }
        scores["largest_class_share"] = self._one_hot(labels).double().mean(dim=0).max()
        scores["unknown_class_share"] = (labels == UNLABELLED).double().mean()
        if logits.shape[1] > 5:
            scores["top5_accuracy"] = (ranked[:, :5] == labels[:, None]).any(dim=1).double().mean()
        return scores

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        if self.mixup:
            self.mixup.redraw(clock.step)

    def batch_builder(self) -> BatchBuilder:
        return self.views

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.average or self.model}

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.model, self.average)] if self.average else []

    def parameter_groups(self) -> list[ParameterGroup]:
        settings, downwards = self.settings, reversed(self.backbone.stages())
        parts = [(part, settings.layer_decay**depth) for depth, part in enumerate(downwards)]
        parts += [(part, settings.head_learning_rate_factor) for part in self.backbone.head(self.model)]
        factors = {parameter: factor for part, factor in parts for parameter in part.parameters()}
        return ParameterGroup.by_factor(factors.items())

    def watched_layers(self) -> dict[str, nn.Module]:
        return self.backbone.end_layers()

    def describe(self) -> str:
        settings = self.settings
        extras = {
            "mixup": settings.mixup_alpha,
            "label smoothing": settings.label_smoothing,
            "RandAugment": settings.randaugment_ops,
            "layer decay": settings.layer_decay < 1,
            "EMA": settings.ema,
        }
        used = ", ".join(name for name, is_on in extras.items() if is_on)
        loss = f"{len(settings.classes):,} classes, by {settings.label_loss}"
        return "; ".join(filter(None, (settings.title, loss, used)))
