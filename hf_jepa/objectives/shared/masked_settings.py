"""The `objective.*` settings of every method that predicts masked features."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from ...backbones.mixer_settings import MIXER_KEYS
from ...backbones.settings import ModelSettings, check_heads, nearest_divisor
from ...common.errors import UsageError
from ...common.settings import PositiveRange, ShareRange, auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ..settings import NEW_HEAD_LR_FACTOR, HeadSettings, SigRegSettings

if TYPE_CHECKING:
    from ...pretrained.parent import Parent

# Below this many patches a side, blocks are one or two patches and crops leave little to see.
SMALLEST_FINE_GRID = 7
NEW_PREDICTOR_WARMUP = 0.2
PREDICTOR_SHAPE = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")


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

    _warmup_is_auto: bool = False

    keeps_predictor = is_self_supervised = True

    def describe_start(self, parent: "Parent") -> str:
        return "with its predictor" if parent.predictor else "which has no predictor, so a new one starts at random"

    def inherit(self, parent: "Parent") -> None:
        if parent.predictor is None:
            self._warmup_is_auto = not self.is_set("predictor_warmup_steps")
            self.fill(predictor_warmup_steps=NEW_PREDICTOR_WARMUP, head_learning_rate_factor=NEW_HEAD_LR_FACTOR)
            return
        config = parent.predictor.config
        parent.impose(self, "objective.", {f"predictor_{key}": getattr(config, key) for key in PREDICTOR_SHAPE})
        if not parent.encoder.config.only_attends:
            parent.impose(self, "objective.", {"predictor_mixer": "attention" if config.only_attends else "same"})
        self.fill(standardize_targets=config.standardized_targets)

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        self.fill(
            crop_scale=(1.0, 1.0) if model.grid_size < SMALLEST_FINE_GRID or data.native_crop else (0.3, 1.0),
            predictor_hidden_size=min(384, max(model.hidden_size // 8 * 4, min(64, model.hidden_size))),
            predictor_num_hidden_layers=min(12, max(1, model.num_hidden_layers // 2)),
            predictor_warmup_steps=0.0,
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

    def resolve_length(self, max_steps: int) -> None:
        if self._warmup_is_auto:  # As a share it would grow with a run that is extended, and freeze the encoder again.
            self.predictor_warmup_steps = float(math.ceil(round(NEW_PREDICTOR_WARMUP * max_steps, 6)))

    def resolve_masks(self, preferred: str, options: Mapping[str, set[str]]) -> None:
        """Choose the mask sampler that takes the options that were given, and reject any that it would ignore."""
        changed = set(self.changed(set().union(*options.values())))
        self.fill(masks=next((name for name in (preferred, *options) if changed <= options[name]), preferred))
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
