"""Supervised training of an encoder and a head, from random weights or from a pretrained model.

This file has its `objective.*` settings, and imports no torch.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, listed, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import NEW_HEAD_LR_FACTOR, CpuDefaults, HeadSettings

if TYPE_CHECKING:
    from ...data.targets import Targets
    from ..facts import RunFacts
    from ..method import Method


class ClassifySettings(AugmentationSettings, HeadSettings):
    title = "Supervised"
    media = None
    needs_labels = is_classifier = takes_any_backbone = True
    summary = "The encoder and a head on it were trained together to predict each sample's label."
    cpu = CpuDefaults(grid=8, steps=1500)

    name: Literal["classify"] = setting("classify", "The training method.")
    labels: Annotated[list[str], BeforeValidator(listed)] = setting(
        [], "Class names, in the order of the classifier's outputs. Default: the classes in the data."
    )
    label_loss: Literal["softmax", "sigmoid"] = setting(
        "softmax",
        "Classification loss: softmax cross-entropy over all classes, or a sigmoid binary cross-entropy for each. "
        "Tags always get the second.",
    )
    label_smoothing: float = setting(
        0.0, "Label smoothing: the fraction of each target that is spread over all classes.", ge=0, lt=1
    )
    mixup_alpha: float = setting(
        0.0,
        "Mixup's alpha: pairs of samples are blended with a weight from Beta(alpha, alpha). 0 turns mixup off.",
        ge=0,
    )
    randaugment_ops: int = setting(
        0, "Number of RandAugment operations on each sample. 0 turns RandAugment off.", ge=0, le=16
    )
    randaugment_magnitude: int = setting(5, "Magnitude of the RandAugment operations, from 0 to 10.", ge=0, le=10)
    head_bias: float = setting(
        0.0, "Initial bias of the classification head. With the `sigmoid` loss, try -log(number of classes)."
    )
    pre_logits: bool = setting(
        False, "Add a hidden layer with tanh before the classification head. No stock transformers class has one."
    )
    layer_decay: float = auto(
        1.0,
        "Layer-wise learning rate decay: each layer's rate is this factor times that of the layer above it.",
        gt=0,
        le=1,
    )
    ema: bool = setting(False, "Evaluate and export an exponential moving average (EMA) of the weights.")

    def output_targets(self, targets: "Targets") -> "Targets":
        """What the classifier predicts, given the `targets` of the data."""
        if len(set(self.labels)) < len(self.labels):
            raise UsageError("objective.labels names a class twice.")
        if targets.label_type == "regression" and (keys := self.changed(["label_loss", "label_smoothing"])):
            raise UsageError(f"objective.{keys[0]} is for classes, and the labels are numbers. Leave it out.")
        if targets.label_type == "regression" and len(self.labels) > 1:
            raise UsageError("A regression has one output, so objective.labels may give only one name.")
        missing = sorted(set(targets.names) - set(self.labels or targets.names))
        if missing and targets.label_type != "regression":
            raise UsageError(f"objective.labels lacks {len(missing):,} of the data's classes, such as {missing[0]!r}.")
        return replace(targets, names=self.labels or targets.names)

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        if facts.parent:
            self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)
        training.fill(optim="adamw" if model.init_from else "muon")

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        self.fill(
            crop_scale=(1.0, 1.0) if data.native_crop else (0.7, 1.0),
            head_learning_rate_factor=1.0,
            layer_decay=0.8 if model.init_from else 1.0,
        )
        self.resolve_views(model.image_size, data)
        if model.whiten_features:
            raise UsageError("model.whiten_features would change what the head reads. Turn it off.")
        if self.randaugment_ops and not data.is_plain_rgb:
            raise UsageError("objective.randaugment_ops needs 8-bit RGB images. Turn it off for this data.")
        if self.changed(["randaugment_magnitude"]) and not self.randaugment_ops:
            raise UsageError("objective.randaugment_magnitude has no effect without --objective.randaugment_ops 2.")

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ...pretrained.heads import with_scaled_outputs
        from ..method import Method, load_parent
        from .objective import Classify

        targets = self.output_targets(facts.targets)
        objective = Classify(self, model, data, targets)
        load_parent(objective, facts.parent, model)
        if targets.label_type == "regression":  # It is trained on standardised numbers, and exported in their own unit.
            return Method(objective, for_export=partial(with_scaled_outputs, scale=targets.std, offset=targets.mean))
        return Method(objective)
