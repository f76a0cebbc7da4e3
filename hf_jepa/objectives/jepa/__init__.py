"""I-JEPA and V-JEPA: predict the features of hidden parts of an image or a video from the visible rest.

This file has their `objective.*` settings, and imports no torch. `prediction.py` has the method, and `ijepa.py` and
`vjepa.py` each one's networks and batches.

An `auto` key has no fixed default: `resolve` chooses it with `fill`, which keeps the first value that a key is given.
So a subclass fills in its own choices before it calls its base.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from ...backbones.mixer_settings import MIXER_KEYS
from ...backbones.settings import ModelSettings, check_heads, input_side, nearest_divisor
from ...common.errors import UsageError
from ...common.settings import PositiveRange, ShareRange, auto, listed, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...hub.files import TWO_VIEWS_KEY
from ...training.settings import TrainingSettings
from ..settings import NEW_HEAD_LR_FACTOR, CpuDefaults, HeadSettings, SigRegSettings
from ..shared import small_data

if TYPE_CHECKING:
    from ...pretrained.parent import Parent
    from ..facts import RunFacts
    from ..method import Method

# Below this many patches a side, blocks are one or two patches and crops leave little to see.
SMALLEST_FINE_GRID = 7
NEW_PREDICTOR_WARMUP = 0.2
MOST_IMAGES_FOR_TWO_VIEWS = 100_000  # on a GPU, where more are enough for the published method
TWO_VIEW_MOMENTUM = 0.98
PREDICTOR_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
MaskName = Literal["random", "blocks", "rectangles", "reference", "scattered"]

_BLOCK_OPTIONS = {"num_targets", "target_scale", "target_aspect"}
_RECTANGLE_OPTIONS = _BLOCK_OPTIONS | {"num_contexts", "allow_overlap"}
IMAGE_MASK_OPTIONS: dict[str, set[str]] = {
    "random": {"mask_ratio"},
    "blocks": _BLOCK_OPTIONS | {"context_ratio"},
    "rectangles": _RECTANGLE_OPTIONS,
    "reference": _RECTANGLE_OPTIONS | {"context_scale", "min_keep"},
    "scattered": {"context_ratio"},
}
_GROUP_OPTIONS = {"group_blocks", "group_scales", "group_durations", "target_aspect"}
VIDEO_MASK_OPTIONS = {
    "blocks": _GROUP_OPTIONS,
    "random": {"mask_ratio"},
    "rectangles": {"num_targets", "target_scale", "target_aspect"},
    "reference": _GROUP_OPTIONS | {"max_temporal_keep", "max_keep", "full_complement"},
}
NARROWEST_ROTARY_HEAD = 6  # a pair of channels for each axis


class MaskedSettings(AugmentationSettings, HeadSettings, SigRegSettings):
    loss: Literal["smooth_l1", "l1", "l2"] = auto(
        "smooth_l1", "Loss between the predicted features and the target features."
    )
    standardize_targets: bool = auto(
        True,
        "Standardise the target features per position, which removes what position alone explains. Off in the "
        "published methods.",
    )
    export: Literal["ema", "student"] = setting(
        "ema", "Which encoder is evaluated and exported: the EMA target encoder, or the student that gets gradients."
    )

    predictor_hidden_size: int = auto(384, "Hidden size (width) of the predictor.", ge=4, multiple_of=4)
    predictor_num_hidden_layers: int = auto(6, "Number of transformer blocks in the predictor.", ge=1)
    predictor_num_attention_heads: int = auto(12, "Number of attention heads in each predictor block.", ge=1)
    predictor_intermediate_size: int = auto(1536, "Hidden size of the MLP in each predictor block.", ge=1)
    predictor_mixer: Literal["same", "attention"] = setting(
        "same", "Token mixers of the predictor: the same as the encoder's, or attention in every layer."
    )
    predictor_warmup_steps: float = auto(
        0.0,
        "Number of initial steps in which only the predictor is trained. A value below 1 is a fraction of the run.",
        ge=0,
    )

    masks: str
    mask_ratio: float = setting(0.5, "With `random` masks, the fraction of the tokens that is masked.", gt=0, lt=1)
    num_targets: int = setting(4, "Number of target blocks in each sample.", ge=1)
    target_scale: ShareRange = setting((0.15, 0.2), "Range of the fraction of the image that a target block covers.")
    target_aspect: PositiveRange = setting((0.75, 1.5), "Range of a target block's aspect ratio (height over width).")

    keeps_predictor = is_self_supervised = True

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        if facts.parent and not facts.parent.predictor:  # `resolve_warmup` follows, once the length is known.
            self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)
            return
        self.fill(predictor_warmup_steps=0.0)
        if facts.parent:
            self.inherit_predictor(facts.parent)

    def inherit_predictor(self, parent: "Parent") -> None:
        config = parent.predictor.config
        parent.impose(self, "objective.", {f"predictor_{key}": getattr(config, key) for key in PREDICTOR_SHAPE})
        if not parent.encoder.config.only_attends:
            parent.impose(self, "objective.", {"predictor_mixer": "attention" if config.only_attends else "same"})
        self.fill(standardize_targets=config.standardized_targets)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        self.fill(
            crop_scale=(1.0, 1.0) if model.grid_size < SMALLEST_FINE_GRID or data.native_crop else (0.3, 1.0),
            predictor_hidden_size=min(384, max(model.hidden_size // 8 * 4, min(64, model.hidden_size))),
            predictor_num_hidden_layers=min(12, max(1, model.num_hidden_layers // 2)),
            head_learning_rate_factor=1.0,
            sigreg_weight=0.0,
            sigreg_slices=256,
        )
        self.resolve_views(model.image_size, data)
        width = self.predictor_hidden_size
        self.fill(
            predictor_num_attention_heads=nearest_divisor(width, min(model.num_attention_heads, width / 24)),
            predictor_intermediate_size=4 * width,
        )
        check_heads(width, self.predictor_num_attention_heads, "objective.predictor_")

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ..method import Method, load_parent

        objective = self.objective_class()(self, model, data)
        load_parent(objective, facts.parent, model)
        if facts.parent and facts.parent.predictor:
            return Method(objective, start="with its predictor")
        return Method(objective, start="which has no predictor, so a new one starts at random")

    @abstractmethod
    def objective_class(self) -> Any:
        """The subclass of `MaskedPrediction`, which is imported late because it needs torch."""

    def resolve_warmup(self, max_steps: int) -> None:
        """In steps, as a share would grow with a run that is extended, and freeze the encoder again."""
        self.fill(predictor_warmup_steps=float(math.ceil(round(NEW_PREDICTOR_WARMUP * max_steps, 6))))

    def resolve_masks(self, preferred: str, options: Mapping[str, set[str]]) -> None:
        """Choose the mask sampler that takes the options that were given, and reject any that it would ignore."""
        changed = set(self.changed(set().union(*options.values())))
        fitting = [name for name in (preferred, *options) if changed <= options[name]]
        self.fill(masks=fitting[0] if fitting else preferred)
        if ignored := sorted(changed - options[self.masks]):
            raise UsageError(
                f"objective.{ignored[0]} has no effect with objective.masks {self.masks}. Change one of the two."
            )

    def predictor_values(self, model: ModelSettings) -> dict[str, Any]:
        """Return the values of the predictor's config that I-JEPA and V-JEPA share."""
        shape = {key: getattr(self, f"predictor_{key}") for key in PREDICTOR_SHAPE}
        if self.predictor_mixer == "same":
            shape |= {key: getattr(model, key) for key in MIXER_KEYS if key != "s5_fusion"}
        return shape | {
            "encoder_hidden_size": model.hidden_size,
            "initializer_range": model.initializer_range,
            "standardized_targets": self.standardize_targets,
        }


class IJepaSettings(MaskedSettings):
    title = "I-JEPA"

    name: Literal["ijepa"] = setting("ijepa", "The training method.")
    two_views: bool = auto(
        False,
        "Take two views of each image, and also predict each view's whitened mean feature from the other. "
        "Off in the published method.",
    )
    masks: MaskName = auto(
        "blocks", "Masking strategy, which chooses the context that the encoder sees and the targets to predict."
    )
    predictor_updates_context: bool = auto(
        True,
        "Pass the context tokens through the predictor's layers, as published. Otherwise the target tokens only "
        "attend to them.",
    )
    context_ratio: float = auto(
        0.25,
        "With `blocks` or `scattered` masks, the largest fraction of the patches that the context may have.",
        gt=0,
        le=1,
    )
    num_contexts: int = setting(1, "Number of context masks for each image. Every context predicts every target.", ge=1)
    allow_overlap: bool = setting(False, "Allow the context to overlap the target patches.")
    context_scale: ShareRange = setting(
        (0.85, 1.0), "With `reference` masks, the range of the fraction of the image that the context block covers."
    )
    min_keep: int = setting(
        10, "With `reference` masks, a context is sampled again unless it has more than this number of patches.", ge=0
    )

    @property
    def summary(self) -> str:  # type: ignore[override]
        start = "In [I-JEPA](https://arxiv.org/abs/2301.08243) an encoder sees part of an image, and a predictor "
        if not self.two_views:
            return start + (
                "regresses what a moving average of that encoder, given the whole image, outputs for the hidden rest."
            )
        return start + (
            "regresses what a moving average of that encoder outputs for hidden patches. Unlike in the paper, that "
            "average saw only those patches, and each of two views also predicted the other's whitened mean feature."
        )

    @property
    def cpu(self) -> CpuDefaults:  # type: ignore[override]
        return CpuDefaults(grid=8) if self.two_views else CpuDefaults()

    def views_per_sample(self, model: ModelSettings) -> float:
        return 2 if self.two_views else 1

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        super().defaults(training, model, facts)
        self.fill(two_views=self._suits_two_views(model, facts))
        if self.two_views:
            small_data.choose_encoder(training, model, facts)
            training.fill(ema_momentum=TWO_VIEW_MOMENTUM)
            training.fill(final_ema_momentum=training.ema_momentum)

    def _suits_two_views(self, model: ModelSettings, facts: "RunFacts") -> bool:
        """They are for small data, unless the recipe has chosen masks, targets or a grid of another kind."""
        has_other_masks = self.is_set("masks") and self.masks != "scattered"
        other_options = self.changed(set().union(*IMAGE_MASK_OPTIONS.values()) - IMAGE_MASK_OPTIONS["scattered"])
        has_other_targets = self.sigreg_weight > 0 or (self.is_set("standardize_targets") and self.standardize_targets)
        if has_other_masks or other_options or has_other_targets or not model.only_attends:
            return False
        side = input_side(model, facts.survey.short_side, facts.has_gpu)
        if model.is_set("patch_size") and side // model.patch_size < SMALLEST_FINE_GRID and not model.init_from:
            return False
        if model.init_from:
            return bool(facts.parent and facts.parent.had_two_views)
        return not facts.has_gpu or (facts.survey.images or math.inf) <= MOST_IMAGES_FOR_TWO_VIEWS

    def inherit_predictor(self, parent: "Parent") -> None:
        super().inherit_predictor(parent)
        self.fill(predictor_updates_context=parent.predictor.config.updates_context)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        if self.two_views:
            self._resolve_two_views(model, data, facts)
        coarse = model.grid_size < SMALLEST_FINE_GRID
        self.resolve_masks("random" if coarse else "blocks", IMAGE_MASK_OPTIONS)
        if self.masks == "scattered" and self.context_ratio > 0.5:
            raise UsageError(
                "`scattered` masks predict as many patches as they see. Lower objective.context_ratio to 0.5."
            )
        self.fill(
            context_ratio=0.25,
            standardize_targets=coarse,
            loss="smooth_l1",
            predictor_updates_context=self.masks != "blocks",
        )
        super().resolve(model, data, facts)

    def _resolve_two_views(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        small_data.choose_views(self, model, data, facts)
        if (self.masks == "scattered" or not self.is_set("masks")) and (facts.has_gpu or facts.budget.is_long):
            self.fill(context_ratio=0.375)  # Where steps are plenty, more patches in each gain more than more steps.
        self.resolve_masks("scattered", IMAGE_MASK_OPTIONS)
        self.fill(standardize_targets=False, loss="l2", predictor_updates_context=False)
        if self.standardize_targets or self.sigreg_weight or self.masks in ("rectangles", "reference"):
            raise UsageError(
                "objective.two_views whitens a summary of its targets, which are one block. It cannot go with "
                "objective.standardize_targets, objective.sigreg_weight, or `rectangles` or `reference` masks."
            )

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        method = super().build(training, model, data, facts)
        return replace(method, config_values={TWO_VIEWS_KEY: True}) if self.two_views else method

    def objective_class(self) -> Any:
        from .ijepa import IJepa
        from .two_views import TwoViewIJepa

        return TwoViewIJepa if self.two_views else IJepa


def _as_range(given: Any) -> Any:
    """Parse a range. A single number such as 0.15 is both ends, and a flag writes a range as 0.1:0.2."""
    if isinstance(given, str) and ":" in given:
        return given.split(":")
    return given if isinstance(given, list | tuple) else (given, given)


GroupShares = Annotated[list[Annotated[ShareRange, BeforeValidator(_as_range)]], BeforeValidator(listed)]
GroupCounts = Annotated[list[Annotated[int, Field(ge=1, le=1000)]], BeforeValidator(listed)]


class VJepaSettings(MaskedSettings):
    title = "V-JEPA"
    media = "video"
    summary = (
        "In [V-JEPA](https://arxiv.org/abs/2404.08471) an encoder sees a small part of a clip, and a predictor "
        "regresses what a moving average of that encoder, given the whole clip, outputs for the hidden rest."
    )

    name: Literal["vjepa"] = setting("vjepa", "The training method.")
    masks: Literal["blocks", "random", "rectangles", "reference"] = auto(
        "blocks", "Masking strategy, which chooses the context that the encoder sees and the targets to predict."
    )
    group_blocks: GroupCounts = setting(
        [8, 2],
        "Number of masked blocks in each mask group. Each group is a separate prediction task on the same clip.",
        min_length=1,
    )
    group_scales: GroupShares = setting(
        [(0.15, 0.15), (0.7, 0.7)],
        "Fraction of a frame that a block covers, for each mask group: a number, or a range as `0.1:0.2`.",
    )
    group_durations: GroupShares = setting(
        [(1.0, 1.0)], "Fraction of a clip's frames that a block spans: one value for each mask group, or one for all."
    )
    max_temporal_keep: float = setting(
        1.0, "With `reference` masks, the fraction of a clip, from its start, in which the context may lie.", gt=0, le=1
    )
    max_keep: PositiveInt | None = setting(None, "With `reference` masks, the maximum number of context tokens.")
    full_complement: bool = setting(
        False, "With `reference` masks, predict every token outside the context, including those truncated from it."
    )
    mask_token_per_group: bool = auto(False, "Give each mask group its own mask token, as V-JEPA 1 does.")
    num_mask_tokens: int = auto(1, "Number of mask tokens that the predictor stores, including unused ones.", ge=1)

    @property
    def num_groups(self) -> int:
        return len(self.group_blocks) if self.masks in ("blocks", "reference") else 1

    def inherit_predictor(self, parent: "Parent") -> None:
        super().inherit_predictor(parent)
        parent.impose(self, "objective.", {"num_mask_tokens": parent.predictor.config.num_mask_tokens})
        self.fill(mask_token_per_group=parent.predictor.config.mask_token_per_group)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        coarse = model.grid_size < SMALLEST_FINE_GRID
        self.resolve_masks("rectangles" if model.factorized else "random" if coarse else "blocks", VIDEO_MASK_OPTIONS)
        if model.factorized and self.masks != "rectangles":
            raise UsageError("model.factorized needs the same patches in every frame: objective.masks rectangles.")
        groups = len(self.group_blocks)
        if len(self.group_scales) != groups or len(self.group_durations) not in (1, groups):
            raise UsageError(
                f"objective.group_blocks makes {groups} groups, so objective.group_scales needs {groups} values, "
                "and objective.group_durations as many or one."
            )
        self.fill(standardize_targets=False, loss="l2" if model.factorized else "l1", mask_token_per_group=False)
        needed = self.num_groups if self.mask_token_per_group else 1
        self.fill(num_mask_tokens=needed)
        if self.num_mask_tokens < needed:
            raise UsageError(f"objective.mask_token_per_group needs {needed} mask tokens, not {self.num_mask_tokens}.")
        super().resolve(model, data, facts)

        if model.positions != "sincos":
            _check_rotary(model.hidden_size, model.num_attention_heads, "model.")
            _check_rotary(self.predictor_hidden_size, self.predictor_num_attention_heads, "objective.predictor_")

    def objective_class(self) -> Any:
        from .vjepa import VJepa

        return VJepa


def _check_rotary(width: int, heads: int, prefix: str) -> None:
    if width // heads % 2 or width // heads < NARROWEST_ROTARY_HEAD:
        raise UsageError(
            f"Rotary positions need heads of an even width of at least {NARROWEST_ROTARY_HEAD}, and "
            f"{prefix}hidden_size {width} over {prefix}num_attention_heads {heads} is {width // heads}."
        )
