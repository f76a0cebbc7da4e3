"""LeJEPA: views of an image should agree, and a batch of them should look like a standard normal.

This file has its `objective.*` settings, and imports no torch.
"""

import math
from typing import TYPE_CHECKING, Literal

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import ShareRange, auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import (
    NEW_HEAD_LR_FACTOR,
    CpuDefaults,
    FixedImagesSettings,
    HeadSettings,
    PatchDropoutSettings,
    SigRegSettings,
)
from ..shared import small_data

if TYPE_CHECKING:
    from ..facts import RunFacts
    from ..method import Method

LOCAL_SHARE = 96 / 224  # of the image's side, as published
SEEN_SHARE, MIN_SEEN_PATCHES = 1 / 3, 20
STORED_PER_FRAME = 3  # A stored clip has this many times `model.num_frames`, from which a step draws a few.
DECODING_SHARE, CACHE_SHARE = 0.25, 0.25  # of `max_minutes` and of the memory
MIN_CLIPS = 32


class LeJepaSettings(AugmentationSettings, FixedImagesSettings, PatchDropoutSettings, HeadSettings, SigRegSettings):
    title = "LeJEPA"
    summary = (
        "In [LeJEPA](https://arxiv.org/abs/2511.08544) one encoder embeds several random views of an image. The loss "
        "pulls them together, and pushes each batch of embeddings towards a standard normal distribution."
    )
    media = None
    is_self_supervised = takes_any_backbone = reads_frames = True
    cpu = CpuDefaults(grid=8, batch=128, steps=1500)

    name: Literal["lejepa"] = setting("lejepa", "The training method.")
    num_global_views: int = setting(
        2,
        "Number of global views (crops at `model.image_size`) of each image. All views are pulled towards the "
        "mean of their embeddings.",
        ge=1,
        le=64,
    )
    num_local_views: int = setting(
        0, "Number of local views (small crops) of each image, in addition to the global views.", ge=0, le=64
    )
    local_size: int = auto(
        96, "Height and width of a local view, in pixels. Must be a multiple of `model.patch_size`.", ge=1
    )
    local_crop_scale: ShareRange = setting(
        (0.05, 0.3), "Range of the fraction of an image's area that a local view covers."
    )
    projector_hidden_size: int = auto(2048, "Width of the projector's two hidden layers.", ge=1)
    projector_output_size: int = auto(64, "Dimension of the projector's output, on which the loss is computed.", ge=1)

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        if facts.parent:
            self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)
        if model.frame_by_frame:  # A mean over a small ViT's patches shows little of slight motion.
            small_data.prefer_resnet(model)
        small_data.choose_encoder(training, model, facts)
        may_store = model.frame_by_frame and not facts.has_gpu and facts.budget.fixed_images
        if self.num_images or (may_store and not self.is_set("num_images")):
            training.fill(dataloader_num_workers=0)  # Its clips will be in this process's memory.

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        small_data.choose_views(self, model, data, facts)
        if not backbone_class(model).can_drop_tokens:
            self.fill(patch_dropout=0.0)
        self.fill(
            patch_dropout=round(max(0, 1 - max(SEEN_SHARE, MIN_SEEN_PATCHES / model.cells)), 3),
            local_size=max(1, round(LOCAL_SHARE * model.grid_size)) * model.patch_size,
            projector_hidden_size=small_data.head_size(model),
            projector_output_size=32 if model.hidden_size < 192 else 64,
            head_learning_rate_factor=1.0,
            sigreg_weight=0.02,
        )
        self.resolve_views(model.image_size, data)
        self._choose_clips(model, data, facts)
        self.fill(sigreg_slices=min(1024, 4 * self.projector_output_size))

        if self.patch_dropout and not backbone_class(model).can_drop_tokens:
            raise UsageError(
                f"model.architecture {model.architecture} cannot drop patches. Set objective.patch_dropout to 0."
            )
        if self.num_local_views and not backbone_class(model).takes_other_sizes(model):
            raise UsageError(f"{model.architecture} takes one size of image. Set objective.num_local_views to 0.")
        if self.num_global_views + self.num_local_views < 2:
            raise UsageError("LeJEPA compares views, so it needs two. Raise objective.num_global_views.")
        if not self.sigreg_weight:
            raise UsageError(
                "Without SIGReg, LeJEPA collapses. Raise objective.sigreg_weight, or pass --objective.name ijepa."
            )
        if self.local_size % model.patch_size or self.local_size > model.image_size:
            raise UsageError(
                f"objective.local_size {self.local_size} must be a multiple of model.patch_size {model.patch_size}, "
                f"up to model.image_size {model.image_size}."
            )

    def _choose_clips(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        """Choose how many clips are kept in memory. A GPU's machine has the cores to decode them at each step."""
        budget = facts.budget
        if facts.has_gpu or not (data.is_video and budget.fixed_images):
            self.fill(num_images=0)
        if self.is_set("num_images"):
            if self.num_images and not data.is_video:
                raise UsageError("LeJEPA reads images anew at each step. Set objective.num_images to 0.")
            self.check_fixed_images(data)
            return
        clip_bytes = STORED_PER_FRAME * model.num_frames * 3 * self.stored_size(model) ** 2
        wanted = min(CACHE_SHARE * facts.machine.memory / clip_bytes, budget.samples or math.inf)
        if facts.clip_seconds and budget.minutes:
            wanted = min(wanted, DECODING_SHARE * 60 * budget.minutes / facts.clip_seconds)
        # Rounded, so that a little noise in the timing seldom changes the run.
        self.num_images = min(budget.fixed_images, max(MIN_CLIPS, int(float(f"{wanted:.2g}"))))

    def stored_size(self, model: ModelSettings) -> int:
        """The resolution of a stored frame, at which a crop of middling size fills the encoder's input."""
        return round(model.image_size / math.sqrt(sum(self.crop_scale) / 2))

    def kept_patches(self, model: ModelSettings) -> int:
        return max(1, round((1 - self.patch_dropout) * model.cells))

    def views_per_sample(self, model: ModelSettings) -> float:
        local_views = self.num_local_views * (self.local_size / model.image_size) ** 2
        return self.frames_per_sample(model) * (self.num_global_views + local_views)

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ..method import Method, load_parent
        from .clip_store import ClipStore
        from .objective import LeJepa

        objective = LeJepa(self, model, data)
        load_parent(objective, facts.parent, model)
        if not (self.num_images and training.max_steps):
            return Method(objective, start="with a new projector")
        shape = self.num_images, STORED_PER_FRAME * model.num_frames, self.stored_size(model)
        return Method(
            objective,
            start="with a new projector",
            feature_cache=lambda reader, opened: ClipStore(opened.train, reader, training, *shape),
        )
