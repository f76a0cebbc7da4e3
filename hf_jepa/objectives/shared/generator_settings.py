"""What the settings of the slot tokenizer and of the prior share."""

import json
from typing import TYPE_CHECKING, Any

from ...backbones.settings import ModelSettings, check_heads, nearest_divisor
from ...common.errors import UsageError
from ...common.settings import auto
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import ObjectiveSettings

if TYPE_CHECKING:
    from ..facts import RunFacts


class GeneratorSettings(ObjectiveSettings):
    """The settings that `slots` and `prior` share. For both, `model.*` describes the frozen encoder."""

    trains_encoder = False

    num_slots: int = auto(
        16,
        "Number of slots (ordered latent vectors) for each image. A prior uses this many of its tokenizer's first"
        " slots.",
        ge=1,
        le=4096,
    )
    hidden_size: int = auto(256, "Hidden size of the slot tokenizer's or the prior's transformers.", ge=4)
    num_hidden_layers: int = auto(4, "Number of transformer blocks in the slot decoder or the prior.", ge=1)
    num_attention_heads: int = auto(
        4, "Number of attention heads in the slot tokenizer or the prior. Must divide `objective.hidden_size`.", ge=1
    )
    sampling_steps: int = auto(
        25,
        "Number of flow-matching steps to sample an image (`slots`) or a slot (`prior`) from noise.",
        ge=2,
        le=10_000,
    )

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        self.fill(hidden_size=384 if facts.has_gpu else 128, num_hidden_layers=8 if facts.has_gpu else 3)
        training.fill(optim="muon", ema_momentum=0.999 if facts.has_gpu else 0.98)
        training.fill(final_ema_momentum=training.ema_momentum)
        if training.base_learning_rate is None:  # The plan's rule is for the encoder, which is not trained.
            rate = 6e-3 if training.optim == "muon" else 1e-3
            training.fill(learning_rate=float(f"{rate * min(1, 128 / self.hidden_size):.2g}"))

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        self.fill(num_attention_heads=nearest_divisor(self.hidden_size, max(1, self.hidden_size / 32)))
        check_heads(self.hidden_size, self.num_attention_heads, "objective.")
        if not data.is_plain_rgb:
            raise UsageError(f"objective.name {self.name} draws 8-bit RGB images, and this data is not such.")
        if model.whiten_features or model.whiten_patches or model.hidden_dropout_prob or model.drop_path_rate:
            raise UsageError("The encoder is frozen, so it takes no model.whiten_* and no dropout. Turn those off.")


def kept_config(config: Any) -> str:
    """The config of a part of the parent as checkpoints keep it: without the keys about the parent's own export."""
    values = json.loads(config.to_json_string(use_diff=False))
    return json.dumps(
        {key: each for key, each in values.items() if not key.startswith(("_name", "auto_map", "hf_jepa"))}
    )
