"""The `objective.*` settings of I-JEPA."""

from typing import TYPE_CHECKING, Literal

from ...data.settings import AugmentationSettings, DataSettings
from ...errors import UsageError
from ...settings import PositiveRange, ShareRange, auto, setting
from ..model_settings import ModelSettings, check_heads, nearest_divisor
from ..settings import ObjectiveSettings

if TYPE_CHECKING:
    from .objective import IJepa

MaskName = Literal["random", "blocks", "reference"]

_BLOCK_OPTIONS = {"num_targets", "target_scale", "target_aspect", "num_contexts", "allow_overlap"}
MASK_OPTIONS: dict[MaskName, set[str]] = {
    "random": {"mask_ratio"},
    "blocks": _BLOCK_OPTIONS,
    "reference": _BLOCK_OPTIONS | {"context_scale", "min_keep"},
}
# Below this many patches a side, blocks are one or two patches and crops leave little to see.
SMALLEST_FINE_GRID = 7


class IJepaSettings(AugmentationSettings, ObjectiveSettings):
    title = "I-JEPA"
    summary = (
        "In [I-JEPA](https://arxiv.org/abs/2301.08243) an encoder sees part of an image, and a predictor "
        "regresses what a moving average of that encoder, given the whole image, outputs for the hidden rest."
    )

    name: Literal["ijepa"] = setting("ijepa", "The training method.")
    loss: Literal["smooth_l1", "l1", "l2"] = setting("smooth_l1", "Distance from prediction to target.")
    standardize_targets: bool = setting(
        True, "Remove from the targets what position alone explains. Off in the published method."
    )
    export: Literal["ema", "student"] = setting("ema", "Which encoder is scored and saved.")

    masks: MaskName = auto("blocks", "Scattered patches or blocks, both of fixed shape, or the published sampler.")
    mask_ratio: float = setting(0.5, "Share of the patches that `random` masks hide.", gt=0, lt=1)
    num_targets: int = setting(4, "Target blocks in each image.", ge=1)
    target_scale: ShareRange = setting((0.15, 0.2), "Share of the image in a target block.")
    target_aspect: PositiveRange = setting((0.75, 1.5), "Height over width of a target block.")
    num_contexts: int = setting(1, "Contexts in each image; every one predicts every target.", ge=1)
    allow_overlap: bool = setting(False, "Let a context include target patches.")
    context_scale: ShareRange = setting((0.85, 1.0), "Share of the image in a `reference` context block.")
    min_keep: int = setting(10, "A `reference` context with no more patches than this is drawn again.", ge=0)

    predictor_hidden_size: int = auto(384, "Width of the predictor.", ge=4, multiple_of=4)
    predictor_num_hidden_layers: int = auto(6, "Blocks in the predictor.", ge=1)
    predictor_num_attention_heads: int = auto(12, "Heads in each block of the predictor.", ge=1)

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        if self.color_distortion and not data.is_plain_rgb:
            raise UsageError("objective.color_distortion needs 8-bit RGB images. Turn it off for this data.")
        coarse = model.grid_size < SMALLEST_FINE_GRID
        self._resolve_masks("random" if coarse else "blocks")
        self.fill(
            crop_scale=(1.0, 1.0) if coarse or data.native_crop else (0.3, 1.0),
            predictor_hidden_size=min(384, max(model.hidden_size // 8 * 4, min(64, model.hidden_size))),
            predictor_num_hidden_layers=min(12, max(1, model.num_hidden_layers // 2)),
        )
        width = self.predictor_hidden_size
        self.fill(predictor_num_attention_heads=nearest_divisor(width, min(model.num_attention_heads, width / 24)))
        check_heads(width, self.predictor_num_attention_heads, "objective.predictor_")

    def _resolve_masks(self, preferred: MaskName) -> None:
        """An option of one sampler selects that sampler, and is never silently ignored by another."""
        defaults = type(self).model_fields
        changed = {key for key in set().union(*MASK_OPTIONS.values()) if getattr(self, key) != defaults[key].default}
        self.fill(masks=next((name for name in (preferred, *MASK_OPTIONS) if changed <= MASK_OPTIONS[name]), preferred))
        if ignored := sorted(changed - MASK_OPTIONS[self.masks]):
            raise UsageError(
                f"objective.{ignored[0]} has no effect with objective.masks {self.masks}. Change one of the two."
            )

    def build(self, model: ModelSettings, data: DataSettings) -> "IJepa":
        from .objective import IJepa

        return IJepa(self, model, data)
