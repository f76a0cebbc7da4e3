"""The `model.*` settings that choose how each layer mixes its tokens."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from ..common.errors import UsageError
from ..common.settings import Settings, auto, listed, setting

Mixers = Annotated[list[Literal["attention", "s5", "linear", "mttt"]], BeforeValidator(listed)]
_PRESET_KEYS = ("mttt_inner_bias", "mttt_decoder_norm", "mttt_learned_start")


class MixerSettings(Settings):
    mixer: Mixers = setting(
        ["attention"],
        "Token mixer of each layer: self-attention, an S5 state-space layer, linear attention, or test-time "
        "training (MTTT). A short list is repeated over the layers.",
        min_length=1,
    )
    mixer_pattern: str | None = setting(
        None,
        "Interleave `model.mixer` with attention: `3:1` repeats three layers of that mixer, then one of attention.",
    )
    scan_order: Literal["raster", "zigzag", "hilbert"] = setting(
        "raster", "Order in which S5 layers scan the patches of an image or frame."
    )
    s5_state_size: int = setting(64, "State size of the S5 layers, in complex numbers.", ge=1, le=4096)
    s5_bidirectional: bool = setting(True, "Make S5 layers scan the tokens backwards as well as forwards.")
    s5_fusion: bool = setting(False, "Add each token's 2D neighbours to the output of the encoder's S5 layers.")
    linear_feature_map: Literal["elu", "identity"] = setting(
        "elu", "Feature map that linear attention applies to its queries and keys."
    )
    linear_normalizer: bool = auto(
        True, "Normalise linear attention's weights to sum to 1. Auto: on only with the `elu` feature map."
    )
    mttt_inner_model: Literal["mlp", "linear"] = setting(
        "mlp", "Inner model that each head of an MTTT layer fits to its input tokens."
    )
    mttt_inner_bias: bool = auto(True, "Give MTTT's inner model biases. Auto: on only if the inner model is `mlp`.")
    mttt_decoder_norm: bool = auto(
        True, "End MTTT's inner decoder with a LayerNorm. Auto: on only if the inner model is `mlp`."
    )
    mttt_learned_start: bool = auto(
        True, "Learn the initial weights of MTTT's inner model. Auto: on only if the inner model is `mlp`."
    )
    mttt_steps: int = setting(1, "Number of gradient steps that an MTTT layer takes on its inner model.", ge=1, le=64)
    mttt_learning_rate: float = setting(1.0, "Learning rate of MTTT's inner gradient steps.", ge=0)
    mttt_sgd: bool = setting(
        False, "Take each of MTTT's inner steps on its own mini-batch of the tokens, instead of on all of them."
    )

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
        """Choose the mixers' "auto" values, and reject any option of a mixer that no layer uses."""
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
