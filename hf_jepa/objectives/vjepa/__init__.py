"""V-JEPA: predict the features of hidden tubes of a video from the visible rest.

This file has its `objective.*` settings, and imports no torch.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import ShareRange, auto, listed, setting
from ...data.settings import DataSettings
from ..shared.masked_settings import SMALLEST_FINE_GRID, MaskedSettings

if TYPE_CHECKING:
    from ...pretrained.parent import Parent
    from .objective import VJepa

_GROUP_OPTIONS = {"group_blocks", "group_scales", "group_durations", "target_aspect"}
MASK_OPTIONS = {
    "blocks": _GROUP_OPTIONS,
    "random": {"mask_ratio"},
    "rectangles": {"num_targets", "target_scale", "target_aspect"},
    "reference": _GROUP_OPTIONS | {"max_temporal_keep", "max_keep", "full_complement"},
}
NARROWEST_ROTARY_HEAD = 6  # a pair of channels for each axis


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

    def inherit(self, parent: "Parent") -> None:
        super().inherit(parent)
        if parent.predictor:
            parent.impose(self, "objective.", {"num_mask_tokens": parent.predictor.config.num_mask_tokens})
            self.fill(mask_token_per_group=parent.predictor.config.mask_token_per_group)

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        coarse = model.grid_size < SMALLEST_FINE_GRID
        self.resolve_masks("rectangles" if model.factorized else "random" if coarse else "blocks", MASK_OPTIONS)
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
        super().resolve(model, data)

        if model.positions != "sincos":
            _check_rotary(model.hidden_size, model.num_attention_heads, "model.")
            _check_rotary(self.predictor_hidden_size, self.predictor_num_attention_heads, "objective.predictor_")

    def build(self, model: ModelSettings, data: DataSettings) -> "VJepa":
        from .objective import VJepa

        return VJepa(self, model, data)


def _check_rotary(width: int, heads: int, prefix: str) -> None:
    if width // heads % 2 or width // heads < NARROWEST_ROTARY_HEAD:
        raise UsageError(
            f"Rotary positions need heads of an even width of at least {NARROWEST_ROTARY_HEAD}, and "
            f"{prefix}hidden_size {width} over {prefix}num_attention_heads {heads} is {width // heads}."
        )
