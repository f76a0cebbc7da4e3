"""A classifier, its loss, and its scores on held-out samples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.settings import ModelSettings
from ...data.image_set import UNLABELLED
from ...data.loading import Batch, BatchBuilder
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...models.classifiers import JepaForImageClassification, JepaForVideoClassification
from ...training.objective import Clock, HeldOut, Loss, Objective, ParameterGroup
from ...training.optim.ema import frozen_copy
from ..shared.encoder_metrics import end_layers, inner_loss_metrics
from .batches import LabelledViews
from .mixup import Mixup
from .settings import ClassifySettings


class Classify(Objective):
    def __init__(self, settings: ClassifySettings, model: ModelSettings, data: DataSettings) -> None:
        super().__init__()
        self.settings = settings
        self.normalize = Normalize(data.image_mean, data.image_std)
        numbers = settings.class_numbers
        self.views = LabelledViews(
            Augmentation(model.image_size, settings), settings.randaugment_ops, settings.randaugment_magnitude, numbers
        )
        config = model.encoder_config(data)
        config.update({"id2label": dict(enumerate(settings.classes)), "label2id": numbers})
        config.update({"pre_logits": settings.pre_logits, "head_bias": settings.head_bias})
        if settings.label_loss == "sigmoid":
            config.problem_type = "multi_label_classification"  # so that the pipelines apply a sigmoid too
        model_class: Any = JepaForVideoClassification if data.is_video else JepaForImageClassification
        self.model = model_class(config)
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
        output = self.model(pixel_values, output_inner_losses=True)
        metrics = {"train_accuracy": (output.logits.argmax(dim=1) == labels).float().mean()}
        if self.may_lack_labels:
            metrics["unlabelled_share"] = 1 - has_label.mean()
        loss = (self._losses(output.logits, targets) * has_label).mean()
        return Loss(loss, metrics | inner_loss_metrics(output.inner_losses))

    def _one_hot(self, labels: Tensor) -> Tensor:
        return (labels[:, None] == torch.arange(len(self.views.numbers), device=labels.device)).float()

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(batch,)"""
        if self.settings.label_loss == "softmax":
            return F.cross_entropy(logits.float(), targets, reduction="none")
        return F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none").sum(dim=1)

    def scores(self, model: nn.Module, held_out: HeldOut) -> dict[str, float]:
        """A class with no training sample counts as a miss, and is left out of the loss."""
        logits = held_out.outputs(lambda pixel_values: model(pixel_values).logits)
        labels = torch.tensor([self.views.numbers.get(str(label), UNLABELLED) for label in held_out.labels])
        ranked = logits.argsort(dim=1, descending=True, stable=True)
        scores = {
            "accuracy": (ranked[:, 0] == labels).double().mean(),
            "validation_loss": self._losses(logits, self._one_hot(labels))[labels != UNLABELLED].mean(),
        }
        scores["largest_class_share"] = self._one_hot(labels).double().mean(dim=0).max()
        scores["unknown_class_share"] = (labels == UNLABELLED).double().mean()
        if logits.shape[1] > 5:
            scores["top5_accuracy"] = (ranked[:, :5] == labels[:, None]).any(dim=1).double().mean()
        return {name: float(score) for name, score in scores.items()}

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
        encoder, settings = self.model.base_model, self.settings
        downwards = [encoder.layernorm, *reversed(encoder.layers), encoder.embeddings]
        factors = {part: settings.layer_decay**depth for depth, part in enumerate(downwards)}
        factors |= {part: settings.head_learning_rate_factor for part in self.model.children() if part is not encoder}
        return ParameterGroup.by_factor(
            (parameter, factor) for part, factor in factors.items() for parameter in part.parameters()
        )

    def watched_layers(self) -> dict[str, nn.Module]:
        return end_layers(self.model.base_model)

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
