"""The `model.*` settings that choose how each layer mixes its tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from ..common.errors import UsageError
from ..common.settings import Settings, auto, listed, setting

Mixers = Annotated[list[Literal["attention", "s5", "linear", "mttt"]], BeforeValidator(listed)]
_PRESET_KEYS = ("mttt_inner_bias", "mttt_decoder_norm", "mttt_learned_start")


class MixerSettings(Settings):
    mixer: Mixers = setting(["attention"], "Each layer's token mixer, repeated up to the depth.", min_length=1)
    mixer_pattern: str | None = setting(None, "`3:1` repeats three layers of `mixer`, then one of attention.")
    scan_order: Literal["raster", "zigzag", "hilbert"] = setting("raster", "The path of S5 over a frame.")
    s5_state_size: int = setting(64, "Complex numbers in the state of S5.", ge=1, le=4096)
    s5_bidirectional: bool = setting(True, "Also scan backwards.")
    s5_fusion: bool = setting(False, "Add each token's 2D neighbours to the output of the encoder's S5 layers.")
    linear_feature_map: Literal["elu", "identity"] = setting("elu", "Applied to linear attention's queries and keys.")
    linear_normalizer: bool = auto(True, "Make linear attention's weights sum to 1. Auto: only with `elu`.")
    mttt_inner_model: Literal["mlp", "linear"] = setting("mlp", "What each head of MTTT fits to its input.")
    mttt_inner_bias: bool = auto(True, "Give the inner model biases. Auto: only with `mlp`.")
    mttt_decoder_norm: bool = auto(True, "End the inner decoder with a LayerNorm. Auto: only with `mlp`.")
    mttt_learned_start: bool = auto(True, "Learn the inner model's first weights. Auto: only with `mlp`.")
    mttt_steps: int = setting(1, "Inner gradient steps.", ge=1, le=64)
    mttt_learning_rate: float = setting(1.0, "The size of an inner step.", ge=0)
    mttt_sgd: bool = setting(False, "Give each inner step its own share of the tokens.")

    @field_validator("mixer_pattern", mode="before")
    @classmethod
    def _two_counts(cls, given: Any) -> Any:
        if given is None:
            return None
        if not (counts := re.fullmatch(r"\s*0*([1-9]\d{0,2})\s*:\s*0*([1-9]\d{0,2})\s*", str(given))):
            raise ValueError(f"needs two numbers of layers, such as 3:1, not {given!r:.40}")
        return ":".join(counts.groups())

    @property
    def only_attends(self) -> bool:
        return set(self.mixer) == {"attention"}

    def resolve_mixers(self, depth: int) -> None:
        """An option of a mixer that no layer has is refused, and never silently ignored."""
        self.fill(linear_normalizer=self.linear_feature_map == "elu")
        self.fill(**dict.fromkeys(_PRESET_KEYS, self.mttt_inner_model == "mlp"))
        for key in self.changed(MixerSettings.model_fields.keys() - {"mixer", "mixer_pattern"}):
            if (kind := "s5" if key == "scan_order" else key.partition("_")[0]) not in self.mixer:
                raise UsageError(f"model.{key} has no effect without --model.mixer {kind}.")
        if self.mixer_pattern and (len(self.mixer) > 1 or self.only_attends):
            raise UsageError(
                "model.mixer_pattern alternates one mixer with attention. Name it, as in --model.mixer s5."
            )
        if len(self.mixer) > depth:
            raise UsageError(f"model.mixer names {len(self.mixer)} layers, and the encoder has {depth}.")
        if self.mixer_pattern and int(self.mixer_pattern.partition(":")[0]) >= depth:
            raise UsageError(f"model.mixer_pattern {self.mixer_pattern} leaves no attention in {depth} layers.")
        if self.mttt_sgd and self.mttt_steps == 1:
            raise UsageError("model.mttt_sgd has no effect with one inner step. Try --model.mttt_steps 4.")


MIXER_KEYS = tuple(MixerSettings.model_fields)
