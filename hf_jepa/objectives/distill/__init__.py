"""Distillation: a student learns a frozen teacher's pooled and patch features, from unlabelled images.

This file has its `objective.*` settings, and imports no torch.
"""

import json
import math
from typing import TYPE_CHECKING, Literal

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import NEW_HEAD_LR_FACTOR, CpuDefaults, FixedImagesSettings, HeadSettings, Inputs
from ..shared import small_data

if TYPE_CHECKING:
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ...pretrained.teacher import Teacher
    from ..facts import RunFacts
    from ..method import Method

TEACHER_FILE = "teacher.json"  # among the files that checkpoints keep
TEACHER_SHARE = 0.4  # of `max_minutes`, for the teacher's pass over the images
CACHE_SHARE = 0.25  # of the device's memory
MIN_IMAGES = 64
STORED_PER_FRAME = 2  # A stored clip has this many times `model.num_frames`, from which a step draws a few.
SHORT_MINUTES, SHORT_SAMPLES = 5, 50_000  # A shorter run gets a smaller student.
SMALL_RESNET_RATE = 0.014
COLOUR_KEYS = ("color_distortion", "gaussian_blur", "solarize")


class DistillSettings(AugmentationSettings, FixedImagesSettings, HeadSettings):
    title = "Distilled"
    summary = "It learned to give the features of a frozen teacher, for whole images and for their patches."
    media = None
    is_self_supervised = takes_any_backbone = reads_frames = True
    cpu = CpuDefaults(grid=8, minutes=20.0)

    name: Literal["distill"] = setting("distill", "The training method.")
    teacher: str | None = setting(
        None, "The frozen encoder whose features the student learns: a folder or a Hub id.", min_length=1
    )
    patch_weight: float = auto(1.0, "Weight of the loss on the patch features, beside 1 for the pooled ones.", ge=0)

    def inputs(self, model: ModelSettings) -> Inputs:
        if not self.teacher:
            raise UsageError("Distilling needs a teacher. Name one, such as --objective.teacher facebook/dinov2-small.")
        return Inputs(model.init_from, teacher=self.teacher)

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        if facts.parent:
            self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)
        training.fill(optim="adamw" if model.init_from else "muon")
        small_data.prefer_resnet(model)  # It learns more than a ViT does from few images.
        if not (facts.has_gpu or model.has_given_shape):
            budget = facts.budget
            is_short = (budget.minutes or math.inf) < SHORT_MINUTES or (budget.samples or math.inf) < SHORT_SAMPLES
            model.fill(size="nano" if is_short else "micro")
            is_tuned = model.architecture == "resnet" and model.size in ("nano", "micro") and not model.init_from
            if is_tuned and training.optim == "muon" and training.base_learning_rate is None:
                training.fill(learning_rate=SMALL_RESNET_RATE)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        assert facts.teacher is not None
        self.fill(
            crop_scale=(0.5, 1.0), horizontal_flip=not data.is_video, patch_weight=1.0, head_learning_rate_factor=1.0
        )
        self.resolve_views(self.view_size(model, facts.teacher), data)
        self._choose_images(data, facts, self._stored_bytes(model, data, facts.teacher), self.stored_frames(model))
        if self.num_images:  # Each image is decoded once.
            data.fill(temporary_cache=False)
            if asked := self.changed(COLOUR_KEYS):
                raise UsageError(f"The teacher must see objective.{asked[0]} too. Set objective.num_images to 0.")
        self.check_fixed_images(data)
        if model.whiten_features:
            raise UsageError("model.whiten_features would undo what the student learns. Turn it off.")

    def _choose_images(self, data: DataSettings, facts: "RunFacts", frame_bytes: int, frames: int) -> None:
        """Choose how many images the teacher's features are stored for. A GPU can afford them at each step."""
        budget, memory, image_bytes = facts.budget, facts.machine.memory, frames * frame_bytes
        if facts.has_gpu or not budget.fixed_images or self.changed(COLOUR_KEYS) or data.native_crop:
            self.fill(num_images=0)
        affordable = math.inf
        if budget.minutes and (seconds := frames / facts.teacher_speed + facts.clip_seconds):
            affordable = TEACHER_SHARE * 60 * budget.minutes / seconds
        wanted = min(affordable, budget.samples or math.inf, CACHE_SHARE * memory / image_bytes)
        # Rounded, so that a little noise in the timing seldom changes the run.
        self.fill(num_images=max(math.ceil(MIN_IMAGES / frames), int(float(f"{wanted:.2g}"))))
        self.num_images = min(self.num_images, budget.fixed_images or self.num_images)
        if (needed := self.num_images * image_bytes) > memory:
            raise UsageError(
                f"objective.num_images {self.num_images:,} would take {needed / 1e9:,.0f} GB, and there are "
                f"{memory / 1e9:,.0f} GB. Lower it, or set it to 0."
            )

    def _stored_bytes(self, model: ModelSettings, data: DataSettings, teacher: "Teacher") -> int:
        pixels = data.num_channels * self.stored_size(model) ** 2 * (4 if data.high_precision else 1)
        return pixels + 2 * teacher.width * (2 + self.stored_grid(model) ** 2)

    def view_size(self, model: ModelSettings, teacher: "Teacher") -> int:
        """The resolution at which an image is read, from which both networks get theirs."""
        return max(teacher.image_size, self.stored_size(model))

    def stored_size(self, model: ModelSettings) -> int:
        """The resolution of a stored image, at which its smallest crop still fills the student's input."""
        return round(model.image_size / math.sqrt(self.crop_scale[0]))

    def stored_grid(self, model: ModelSettings) -> int:
        return math.ceil(self.stored_size(model) / model.patch_size)

    def stored_frames(self, model: ModelSettings) -> int:
        return STORED_PER_FRAME * model.num_frames if model.frame_by_frame else 1

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ..method import Method, load_parent
        from .objective import Distill, TargetStore

        assert facts.teacher is not None
        files = {TEACHER_FILE: json.dumps({"weights": facts.teacher.fingerprint(), "pooling": facts.teacher.pooling})}
        if facts.files and facts.files != files:
            raise UsageError(
                f"Cannot resume: {facts.teacher.name} does not hold the weights that the run began with. Give that "
                "model as --objective.teacher, or start a new run."
            )
        objective = Distill(self, model, data, facts.teacher)
        load_parent(objective, facts.parent, model)
        return Method(
            objective,
            pooling=model.own_pooling,
            files=files,
            feature_cache=lambda reader, opened: TargetStore(objective, reader, opened.train, training),
        )

    def evaluators(self, run: "RunContext", facts: "RunFacts") -> "list[Evaluator]":
        from ...evaluation.encoder_evaluators import encoder_evaluators

        return encoder_evaluators(run, run.subset(always_cross_validates=True))
