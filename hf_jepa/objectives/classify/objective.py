"""A classifier, its batches, its loss, and its scores on held-out samples."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import v2

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws, Purpose, generator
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
from ..shared.labels import check_known
from . import ClassifySettings

MAGNITUDES = 11  # from 0 to 10, as in the paper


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


@dataclass(frozen=True)
class LabelledViews:
    augment: Augmentation
    randaugment_ops: int
    randaugment_magnitude: int
    targets: Targets

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        views = self.augment([sample.image for sample in samples], draws)
        if self.randaugment_ops:
            views = self._randaugmented(views, draws)
        labels = [sample.label for sample in samples]
        new = [name for label in labels for name in self.targets.unknown(label)]
        check_known(new, "Start again, with all classes in --objective.labels.")
        has_label = torch.tensor([label is not None for label in labels])
        return {"images": views, "labels": self.encoded(labels), "has_label": has_label}

    def encoded(self, labels: list[str | None]) -> Tensor:
        """Return class numbers (batch,), flags (batch, tags) or standardised numbers (batch, 1)."""
        encoded = self.targets.encode(labels)
        if self.targets.label_type == "regression":
            return torch.from_numpy((encoded - self.targets.mean) / self.targets.std).float()
        return torch.from_numpy(encoded)

    def _randaugmented(self, views: Tensor, draws: Draws) -> Tensor:
        """Apply RandAugment. torchvision uses the global random generator, so that is seeded for each sample."""
        transform = v2.RandAugment(
            self.randaugment_ops, self.randaugment_magnitude, MAGNITUDES, v2.InterpolationMode.BILINEAR, fill=128
        )
        changed = []
        with torch.random.fork_rng(devices=[]):
            for view, uniform in zip(views, draws.uniform(), strict=True):
                torch.default_generator.manual_seed(int(uniform * 2**32))
                changed.append(transform(view))
        return torch.stack(changed)


class Mixup(nn.Module):
    """Mixup (https://arxiv.org/abs/1710.09412), with one mixing weight for all devices in a step."""

    share: Tensor  # the weight of the other sample: at most a half

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha, self.seed = alpha, torch.initial_seed()
        self.register_buffer("share", torch.empty(()))
        self.redraw(0)

    def redraw(self, step: int) -> None:
        """Sample the mixing weight for `step`. This runs between steps, so a compiled forward pass needs no RNG."""
        share = generator(self.seed, Purpose.MIXUP, step).beta(self.alpha, self.alpha)
        self.share.fill_(min(share, 1 - share))

    def forward(self, rows: Tensor) -> Tensor:
        """Blend each row with the one before it in the device's batch."""
        return rows.lerp(rows.roll(1, dims=0), self.share)
