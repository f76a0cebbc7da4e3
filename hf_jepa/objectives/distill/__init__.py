"""Distillation: a student learns a frozen teacher's pooled and patch features, from unlabelled images.

This file has its `objective.*` settings, and imports no torch.
"""

import json
import math
from typing import TYPE_CHECKING, Any, Literal, cast

from ...backbones.settings import IMAGE_KEYS, VIT_KEYS, ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import NEW_HEAD_LR_FACTOR, Budget, FeatureCache, FixedImagesSettings, HeadSettings

if TYPE_CHECKING:
    from ...data.opening import RunData
    from ...data.reading import ImageReader
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ...hub.lineage import Lineage
    from ...pretrained.parent import Parent
    from ...pretrained.teacher import Teacher
    from ...training.objective import Objective
    from .objective import Distill

TEACHER_FILE = "teacher.json"  # among the files that checkpoints keep
TEACHER_SHARE = 0.4  # of `max_minutes`, for the teacher's pass over the images
CACHE_SHARE = 0.25  # of the device's memory
MIN_IMAGES = 64
SHORT_MINUTES, SHORT_SAMPLES = 5, 50_000  # A shorter run gets a smaller student.
SMALL_RESNET_RATE = 0.014
COLOUR_KEYS = ("color_distortion", "gaussian_blur", "solarize")


class DistillSettings(AugmentationSettings, FixedImagesSettings, HeadSettings):
    title = "Distilled"
    summary = "It learned to give the features of a frozen teacher, for whole images and for their patches."
    is_self_supervised = gains_from_cpu_bf16 = takes_any_backbone = True
    cpu_grid = 8
    cpu_minutes = 20.0

    name: Literal["distill"] = setting("distill", "The training method.")
    teacher: str | None = setting(
        None, "The frozen image encoder whose features the student learns: a folder or a Hub id.", min_length=1
    )
    patch_weight: float = auto(1.0, "Weight of the loss on the patch features, beside 1 for the pooled ones.", ge=0)

    _teacher: "Teacher | None" = None
    _budget: Budget | None = None
    _pooling: str = "mean"

    @property
    def feature_pooling(self) -> str:
        return self._pooling

    @property
    def teacher_name(self) -> str:
        if not self.teacher:
            raise UsageError("Distilling needs a teacher. Name one, such as --objective.teacher facebook/dinov2-small.")
        return self.teacher

    @property
    def teacher_lineage(self) -> "Lineage | None":
        return self._teacher.lineage if self._teacher else None

    def learn_from(self, teacher: "Teacher") -> None:
        fingerprint = json.dumps({"weights": teacher.fingerprint(), "pooling": teacher.pooling})
        if self._files.get(TEACHER_FILE, fingerprint) != fingerprint:
            raise UsageError(
                f"Cannot resume: {teacher.name} does not hold the weights that the run began with. Give that model as "
                "--objective.teacher, or start a new run."
            )
        self._teacher, self._files = teacher, {TEACHER_FILE: fingerprint}

    def inherit(self, parent: "Parent") -> None:
        self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        training.fill(optim="adamw" if model.init_from else "muon")
        if not model.changed([*VIT_KEYS, *IMAGE_KEYS]):  # It learns more than a ViT does from few images.
            model.fill(architecture="resnet")
        if not (budget.has_gpu or model.has_given_shape):
            is_short = (budget.minutes or math.inf) < SHORT_MINUTES or (budget.samples or math.inf) < SHORT_SAMPLES
            model.fill(size="nano" if is_short else "micro")
            is_tuned = model.architecture == "resnet" and model.size in ("nano", "micro") and not model.init_from
            if is_tuned and training.optim == "muon" and training.base_learning_rate is None:
                training.fill(learning_rate=SMALL_RESNET_RATE)
        self._budget = budget

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        if self._teacher is None:
            import torch

            from ...pretrained.teacher import Teacher

            self.learn_from(Teacher.open(self.teacher_name, torch.device("cpu")))
        self._pooling = model.own_pooling
        self.fill(crop_scale=(0.5, 1.0), horizontal_flip=True, patch_weight=1.0, head_learning_rate_factor=1.0)
        self.resolve_views(self.view_size(model), data)
        if self._budget:
            self._choose_images(model, data, self._budget)
        if self.num_images:  # Each image is decoded once.
            data.fill(temporary_cache=False)
            if asked := self.changed(COLOUR_KEYS):
                raise UsageError(f"The teacher must see objective.{asked[0]} too. Set objective.num_images to 0.")
        self.check_fixed_images(data)
        if model.whiten_features:
            raise UsageError("model.whiten_features would undo what the student learns. Turn it off.")

    def _choose_images(self, model: ModelSettings, data: DataSettings, budget: Budget) -> None:
        """Choose how many images the teacher's features are stored for. A GPU can afford them at each step."""
        if budget.has_gpu or not budget.fixed_images or self.changed(COLOUR_KEYS) or data.native_crop:
            self.fill(num_images=0)
        image_bytes = self._stored_bytes(model, data)
        affordable = TEACHER_SHARE * 60 * (budget.minutes or math.inf) * budget.teacher_speed
        wanted = min(affordable, budget.samples or math.inf, CACHE_SHARE * budget.memory / image_bytes)
        # Rounded, so that a little noise in the timing seldom changes the run.
        self.fill(num_images=max(MIN_IMAGES, int(float(f"{wanted:.2g}"))))
        self.num_images = min(self.num_images, budget.fixed_images or self.num_images)
        if (needed := self.num_images * image_bytes) > budget.memory:
            raise UsageError(
                f"objective.num_images {self.num_images:,} would take {needed / 1e9:,.0f} GB, and there are "
                f"{budget.memory / 1e9:,.0f} GB. Lower it, or set it to 0."
            )

    def _stored_bytes(self, model: ModelSettings, data: DataSettings) -> int:
        assert self._teacher is not None
        pixels = data.num_channels * self.stored_size(model) ** 2 * (4 if data.high_precision else 1)
        return pixels + 2 * self._teacher.width * (2 + self.stored_grid(model) ** 2)

    def view_size(self, model: ModelSettings) -> int:
        """The resolution at which an image is read, from which both networks get theirs."""
        assert self._teacher is not None
        return max(self._teacher.image_size, self.stored_size(model))

    def stored_size(self, model: ModelSettings) -> int:
        """The resolution of a stored image, at which its smallest crop still fills the student's input."""
        return round(model.image_size / math.sqrt(self.crop_scale[0]))

    def stored_grid(self, model: ModelSettings) -> int:
        return math.ceil(self.stored_size(model) / model.patch_size)

    def tokens_per_sample(self, model: ModelSettings) -> int:
        return model.cells

    def build(self, model: ModelSettings, data: DataSettings) -> "Distill":
        from .objective import Distill

        assert self._teacher is not None
        return Distill(self, model, data, self._teacher)

    def feature_cache(
        self, objective: "Objective", reader: "ImageReader", data: "RunData", training: TrainingSettings
    ) -> FeatureCache | None:
        from .targets import TargetStore

        return TargetStore(cast(Any, objective), reader, data.train, training)

    def evaluators(self, run: "RunContext") -> "list[Evaluator]":
        from ...evaluation.encoder_evaluators import encoder_evaluators

        return encoder_evaluators(run, run.subset(always_cross_validates=True))
