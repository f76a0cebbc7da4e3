"""Adapting a pretrained encoder: its last blocks learn to predict what all views of an image have in common.

This file has its `objective.*` settings, and imports no torch.
"""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import CpuDefaults, FixedImagesSettings, PatchDropoutSettings
from . import rules

if TYPE_CHECKING:
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ...pretrained.parent import Parent
    from ..facts import RunFacts
    from ..method import Method

PARENT_FILE, SPREAD_FILE = "parent.json", "spread.json"  # among the files that checkpoints keep


class AdaptSettings(AugmentationSettings, FixedImagesSettings, PatchDropoutSettings):
    title = "Adapted"
    summary = (
        "Its last blocks were trained to predict, from one view of an image or a part of it, the features that "
        "it shares with the images most like it. Those were read from several depths of the frozen parent."
    )
    media = None
    is_self_supervised = fits_to_parent = takes_any_backbone = reads_frames = True
    cpu = CpuDefaults(minutes=20.0)

    name: Literal["adapt"] = setting("adapt", "The training method.")
    num_views: int = auto(4, "Number of random views of each image, whose shared features are the target.", ge=2, le=64)
    num_fitted_images: int = auto(1000, "Number of images from which the map to the targets is fitted.", ge=1)
    quarter_turns: bool = auto(False, "Turn each view a right angle further than the last, for images with no up.")
    num_neighbours: int = auto(
        0, "Number of nearest images whose shared features count in an image's target; 0 is off.", ge=0, le=100
    )
    parent_weight: float = auto(0.0, "Weight of the parent's own vector in an image's target, beside 1.", ge=0)
    cache_gb: float = auto(
        0.0,
        "Most memory, in GB for each process, for the frozen blocks' output on the fixed views. 0 computes it again "
        "at each step.",
        ge=0,
    )
    pooling: Literal["cls", "mean", "pooler"] = auto(
        "cls", "The vector that is trained: the class token, the mean patch, or CLIP's or SigLIP's own."
    )
    anchor_weight: float = auto(0.0, "Weight of the loss that keeps the patch features like the parent's.", ge=0)
    parent_share: float = auto(
        0.0, "Share of the parent in the final weights. The last step averages the trained ones with it.", ge=0, lt=1
    )
    keep_parent_if_better: bool = auto(
        True,
        "Export the parent, at its best pooling, if labels show that it scores above the adapted model. With no labels "
        "and no steps, centre a vision transformer's features.",
    )

    @property
    def trained_views(self) -> int:
        """How many of an image's views one step trains on. New views cost a pass each, so all of them are used."""
        return 1 if self.num_images else self.num_views

    def _inherit_pooling(self, parent: "Parent") -> None:
        own = parent.backbone.own_pooling
        if own == "pooler" and not parent.backbone.can_drop_tokens:  # Only its stages are adapted, and not its head.
            own = "mean"
        self.fill(pooling=own)
        if self.pooling not in (own, "mean"):
            raise UsageError(f"objective.pooling is {self.pooling}, which {parent.name} lacks. Try {own}.")

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        if not model.init_from:
            raise UsageError(
                "Adapting needs a pretrained encoder. Name one, such as --model.init_from facebook/dinov2-small."
            )
        if facts.parent:
            self._inherit_pooling(facts.parent)
        if facts.trial:  # A resumed run has every value already.
            rules.fit_to_budget(self, training, model, facts)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        # A mirror would turn motion to the left into motion to the right.
        self.fill(
            crop_scale=(0.5, 1.0), horizontal_flip=not data.is_video, patch_dropout=rules.patch_dropout(model, data)
        )
        self.fill(quarter_turns=False, num_neighbours=0, parent_weight=0.0)
        self.fill(anchor_weight=rules.ANCHOR_WEIGHT if self.reads_class_token(model) else 0.0)
        if not backbone_class(model).can_drop_tokens and (
            self.patch_dropout or self.anchor_weight or self.parent_share
        ):
            raise UsageError(
                f"model.architecture {model.architecture} is adapted on whole views and with no anchor. Leave out "
                "objective.patch_dropout, objective.anchor_weight and objective.parent_share."
            )
        if not backbone_class(model).can_drop_tokens and model.trainable_layers == 0:
            raise UsageError(f"model.trainable_layers 0 leaves a {model.architecture} nothing to learn. Raise it.")
        if data.is_video and (self.num_neighbours or self.parent_weight):
            raise UsageError("objective.num_neighbours and objective.parent_weight are for images. Leave them out.")
        is_a_copy = facts.budget.samples == 0 and not self.keep_parent_if_better
        if facts.parent and facts.survey.short_side < facts.parent.image_size and not (is_a_copy or data.is_video):
            # A parent's crop suits photographs, which have a margin. Small pictures have been cropped already.
            data.resize_like(data.resizing._replace(zoom=1.0))
        self.resolve_views(model.image_size, data)
        if self.num_images and self.cache_gb:  # Each image is decoded once.
            data.fill(temporary_cache=False)
        self.check_fixed_images(data)
        if 0 < self.cache_gb < (needed := self.num_images * self.num_views * rules.view_gb(model, data.num_channels)):
            raise UsageError(
                f"The views of objective.num_images {self.num_images:,} take {needed:.3g} GB, and objective.cache_gb "
                f"is {self.cache_gb:g}. Lower the first, or raise the second."
            )
        if self.pooling == "mean" and not model.exports_normed_patches:
            raise UsageError("objective.pooling mean cannot adapt CLIP, whose patches skip its last norm. Try pooler.")
        if model.whiten_features or not model.only_attends:
            raise UsageError("Adapting needs attention in every layer, and whitens its targets itself. Try lejepa.")

    def reads_class_token(self, model: ModelSettings) -> bool:
        return self.pooling != "mean" and model.architecture != "siglip" and backbone_class(model).can_drop_tokens

    def kept_patches(self, model: ModelSettings) -> int:
        return max(1, round((1 - self.patch_dropout) * model.grid_size**2))

    def frames_per_sample(self, model: ModelSettings) -> int:
        return model.grid[0]

    def views_per_sample(self, model: ModelSettings) -> float:
        return self.trained_views * (1 - self.patch_dropout)

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ..method import Method, load_parent
        from .stock import AdaptStock
        from .views import ViewStore
        from .vit import AdaptVit

        files = _kept_files(facts)
        kind = AdaptVit if backbone_class(model).can_drop_tokens else AdaptStock
        objective = kind(self, model, data, **json.loads(files.get(PARENT_FILE, "{}")))
        if facts.parent:
            load_parent(objective, facts.parent, model)
            objective.start_from(facts.parent.extras)
        return Method(
            objective,
            start="whose class the export keeps",
            pooling=self.pooling,
            files=files,
            feature_cache=lambda reader, opened: ViewStore(objective, reader, opened.train, training),
        )

    def evaluators(self, run: "RunContext", facts: "RunFacts") -> "list[Evaluator]":
        from ...evaluation.encoder_evaluators import encoder_evaluators
        from ...evaluation.parent_trial import Spread
        from ...evaluation.probes.evaluator import RunProbes
        from .guard import ParentGuard

        subset = run.subset(always_cross_validates=True)
        evaluators = encoder_evaluators(run, subset)
        probes = next((each for each in evaluators if isinstance(each, RunProbes)), None)
        spread = Spread(**json.loads(facts.files[SPREAD_FILE]))
        return [*evaluators, ParentGuard(run, cast(Any, run.objective), spread, subset, probes)]


def _kept_files(facts: "RunFacts") -> Mapping[str, str]:
    """What a resumed run must know of its parent."""
    parent, trial = facts.parent, facts.trial
    if parent is None or trial is None:
        return facts.files
    stem = parent.backbone.stages()[0]
    kept: dict[str, Any] = {"depths": rules.DEPTHS, "stem_rate_factor": rules.stem_rate_factor(stem.parameters())}
    if parent.backbone.can_drop_tokens:
        extras = parent.extras.config if parent.extras else None
        kept |= {"table_size": parent.encoder.config.image_size, "remainder": extras}
    return {PARENT_FILE: json.dumps(kept), SPREAD_FILE: json.dumps(trial.spread._asdict())}
