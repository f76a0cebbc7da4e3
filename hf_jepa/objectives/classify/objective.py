"""A classifier, its loss, and its scores on held-out samples."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...data.loading import Batch, BatchBuilder
from ...data.settings import DataSettings
from ...data.table import UNLABELLED
from ...data.targets import PROBLEM_TYPES, Targets
from ...data.transforms import Augmentation, Normalize
from ...evaluation.metrics import METRICS
from ...evaluation.objective_scores import PER_QUERY
from ...pretrained.heads import head_config
from ...pretrained.kinds import trained_backbone
from ...training.objective import Clock, HeldOut, Loss, Objective, ParameterGroup
from ...training.optim.ema import frozen_copy
from . import ClassifySettings
from .batches import LabelledViews, Mixup


class Classify(Objective):
    def __init__(self, settings: ClassifySettings, model: ModelSettings, data: DataSettings, targets: Targets) -> None:
        super().__init__()
        self.settings = settings
        self.normalize = Normalize(data.image_mean, data.image_std)
        self.targets = targets
        augment = Augmentation(model.image_size, settings)
        self.views = LabelledViews(augment, settings.randaugment_ops, settings.randaugment_magnitude, self.targets)
        head = head_config(self.targets) | {"pre_logits": settings.pre_logits, "head_bias": settings.head_bias}
        if settings.label_loss == "sigmoid":
            head["problem_type"] = PROBLEM_TYPES["multilabel"]  # so that the pipelines apply a sigmoid too
        by_type = {"multiclass": settings.label_loss, "multilabel": "sigmoid", "regression": "squared error"}
        self.loss_name = by_type[self.targets.label_type]
        self.model = backbone_class(model).build_classifier(model, data, head)
        self.backbone = trained_backbone(self.model)
        self.average = frozen_copy(self.model) if settings.ema else None
        self.mixup = Mixup(settings.mixup_alpha) if settings.mixup_alpha else None
        self.may_lack_labels = data.streaming

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values, labels, has_label = self.normalize(batch["images"]), batch["labels"], batch["has_label"].float()
        targets = self._dense(labels)
        # Each tag is a choice between two classes.
        uniform = targets.mean(dim=1, keepdim=True) if labels.ndim == 1 else torch.full_like(targets, 0.5)
        targets = targets.lerp(uniform, self.settings.label_smoothing)
        if self.mixup:
            pixel_values, targets = self.mixup(pixel_values), self.mixup(targets)
            has_label = has_label * has_label.roll(1)
        logits, own_metrics = self.backbone.classify(self.model, pixel_values)
        metrics = {"train_accuracy": (logits.argmax(dim=1) == labels).float().mean()} if labels.ndim == 1 else {}
        if self.may_lack_labels:
            metrics["unlabelled_share"] = 1 - has_label.mean()
        loss = (self._losses(logits, targets) * has_label).mean()
        return Loss(loss, metrics | own_metrics)

    def _dense(self, labels: Tensor) -> Tensor:
        """A value for each of the model's outputs: (batch, outputs)."""
        if labels.ndim > 1:
            return labels.float()
        return (labels[:, None] == torch.arange(len(self.targets.names), device=labels.device)).float()

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the loss of each sample, as (batch,)."""
        if self.loss_name == "softmax":
            return F.cross_entropy(logits.float(), targets, reduction="none")
        loss = F.binary_cross_entropy_with_logits if self.loss_name == "sigmoid" else F.mse_loss
        return loss(logits.float(), targets, reduction="none").sum(dim=1)

    def scores(self, model: nn.Module, held_out: HeldOut) -> Mapping[str, float | Tensor]:
        """Compute the held-out scores and loss. A class unseen in training counts as a miss, and is not in the loss."""
        logits, targets = held_out.outputs(lambda pixel_values: model(pixel_values).logits), self.targets
        labels, metric = self.views.encoded(held_out.labels), METRICS[targets.label_type]
        losses, unknown = self._losses(logits, self._dense(labels)), list(map(targets.unknown, held_out.labels))
        shared = {"unknown_class_share": sum(map(bool, unknown)) / len(unknown)}
        if labels.ndim > 1:
            predictions, truth = logits.double().numpy() * targets.std + targets.mean, targets.encode(held_out.labels)
            per_query = torch.from_numpy(metric.per_query(predictions, truth))
            scores = metric.scores(metric.name, predictions, truth) | shared
            return scores | {"validation_loss": losses.mean(), metric.name + PER_QUERY: per_query}
        ranked = logits.argsort(dim=1, descending=True, stable=True)
        of_classes = {"accuracy": ranked[:, 0] == labels, "validation_loss": losses[labels != UNLABELLED].mean()}
        of_classes["largest_class_share"] = self._dense(labels).double().mean(dim=0).max()
        if logits.shape[1] > 5:
            of_classes["top5_accuracy"] = (ranked[:, :5] == labels[:, None]).any(dim=1).double().mean()
        return of_classes | shared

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
        count = len(self.targets.names)
        outputs = {"multiclass": f"{count:,} classes", "multilabel": f"{count:,} tags", "regression": "a number"}
        loss = f"{outputs[self.targets.label_type]}, by {self.loss_name}"
        return "; ".join(filter(None, (settings.title, loss, used)))
