"""I-JEPA: predict the features of hidden parts of an image from the visible rest.

This file has its `objective.*` settings, and imports no torch.
"""

from typing import TYPE_CHECKING, Literal

from ...backbones.settings import ModelSettings
from ...common.settings import ShareRange, auto, setting
from ...data.settings import DataSettings
from ..shared.masked_settings import SMALLEST_FINE_GRID, MaskedSettings

if TYPE_CHECKING:
    from ...pretrained.parent import Parent
    from .objective import IJepa

MaskName = Literal["random", "blocks", "rectangles", "reference"]

_BLOCK_OPTIONS = {"num_targets", "target_scale", "target_aspect"}
_RECTANGLE_OPTIONS = _BLOCK_OPTIONS | {"num_contexts", "allow_overlap"}
MASK_OPTIONS: dict[str, set[str]] = {
    "random": {"mask_ratio"},
    "blocks": _BLOCK_OPTIONS | {"context_ratio"},
    "rectangles": _RECTANGLE_OPTIONS,
    "reference": _RECTANGLE_OPTIONS | {"context_scale", "min_keep"},
}


class IJepaSettings(MaskedSettings):
    title = "I-JEPA"
    summary = (
        "In [I-JEPA](https://arxiv.org/abs/2301.08243) an encoder sees part of an image, and a predictor "
        "regresses what a moving average of that encoder, given the whole image, outputs for the hidden rest."
    )

    name: Literal["ijepa"] = setting("ijepa", "The training method.")
    masks: MaskName = auto(
        "blocks", "Masking strategy, which chooses the context that the encoder sees and the targets to predict."
    )
    predictor_updates_context: bool = auto(
        True,
        "Pass the context tokens through the predictor's layers, as published. Otherwise the target tokens only "
        "attend to them.",
    )
    context_ratio: float = setting(
        0.25, "With `blocks` masks, the largest fraction of the patches that the context may have.", gt=0, le=1
    )
    num_contexts: int = setting(1, "Number of context masks for each image. Every context predicts every target.", ge=1)
    allow_overlap: bool = setting(False, "Allow the context to overlap the target patches.")
    context_scale: ShareRange = setting(
        (0.85, 1.0), "With `reference` masks, the range of the fraction of the image that the context block covers."
    )
    min_keep: int = setting(
        10, "With `reference` masks, a context is sampled again unless it has more than this number of patches.", ge=0
    )

    def inherit(self, parent: "Parent") -> None:
        super().inherit(parent)
        if parent.predictor:
            self.fill(predictor_updates_context=parent.predictor.config.updates_context)

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        coarse = model.grid_size < SMALLEST_FINE_GRID
        self.resolve_masks("random" if coarse else "blocks", MASK_OPTIONS)
        self.fill(
            standardize_targets=coarse,
            loss="smooth_l1",
            predictor_updates_context=self.masks != "blocks",
        )
        super().resolve(model, data)

    def build(self, model: ModelSettings, data: DataSettings) -> "IJepa":
        from .objective import IJepa

        return IJepa(self, model, data)
