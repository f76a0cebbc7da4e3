"""The slot tokenizer: turns a frozen encoder's features into ordered latent vectors (slots), and those into images.

This file has its `objective.*` settings, and imports no torch.
"""

import json
from typing import TYPE_CHECKING, Literal

from ...backbones.settings import ModelSettings, nearest_divisor
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import CpuDefaults, Inputs
from ..shared.generator_settings import GeneratorSettings, kept_config

if TYPE_CHECKING:
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ..facts import RunFacts
    from ..method import Method

PREDICTOR_CONFIG = "predictor_config.json"
LARGEST_AUTO_SIZE = 64
_IN_CONFIG = (
    *("num_slots", "slot_dim", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("decoded_size", "decoder_patch_size", "sampling_steps"),
)


class SlotsSettings(AugmentationSettings, GeneratorSettings):
    title = "Slot"
    keeps_predictor = True
    summary = (
        "As in [Semanticist](https://arxiv.org/abs/2503.08685), an image becomes an ordered list of slots, and a "
        "flow-matching decoder draws it again from any number of the first."
    )
    cpu = CpuDefaults(steps=1500)

    name: Literal["slots"] = setting("slots", "The training method.")
    slot_dim: int = setting(16, "Dimension of each slot vector.", ge=3, le=4096)
    decoded_size: int = auto(64, "Height and width of the decoder's output images, in pixels.", ge=2, le=1024)
    decoder_patch_size: int = auto(
        8, "Patch size of the decoder, in pixels. Must divide `objective.decoded_size`.", ge=1
    )
    encoder_steps: int | None = setting(
        None,
        "Number of steps of the I-JEPA run that first pretrains an encoder if `model.init_from` is not given. "
        "Default: chosen as for any I-JEPA run.",
        ge=1,
    )

    def inputs(self, model: ModelSettings) -> Inputs:
        length = {"max_steps": self.encoder_steps} if self.encoder_steps else {}
        return Inputs(model.init_from, pretraining={"objective.name": "ijepa", "objective.two_views": False, **length})

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        super().defaults(training, model, facts)
        self.fill(num_slots=16 if facts.has_gpu else 8)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        super().resolve(model, data, facts)
        self.fill(crop_scale=(1.0, 1.0), decoded_size=min(LARGEST_AUTO_SIZE, model.image_size), sampling_steps=20)
        grid = 16 if facts.has_gpu else 4
        self.fill(decoder_patch_size=nearest_divisor(self.decoded_size, min(8, self.decoded_size / grid)))
        self.resolve_views(model.image_size, data)
        if self.decoded_size % self.decoder_patch_size or self.decoded_size > model.image_size:
            raise UsageError(
                f"objective.decoded_size {self.decoded_size} must be a multiple of objective.decoder_patch_size "
                f"{self.decoder_patch_size}, up to model.image_size {model.image_size}."
            )

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ...backbones.vit.backbone import vit_config
        from ...models.slot_tokenizer import JepaSlotTokenizerConfig
        from ..method import Method, load_parent
        from .objective import Slots

        parent, files = facts.parent, facts.files
        if parent and parent.predictor:
            files = {PREDICTOR_CONFIG: kept_config(parent.predictor.config)}
        predictor = json.loads(files.get(PREDICTOR_CONFIG, "null"))
        config = JepaSlotTokenizerConfig(
            **{key: getattr(self, key) for key in _IN_CONFIG},
            encoder_config=vit_config(model, data),
            predictor_config=predictor and predictor | {"grid_size": model.grid_size},
            image_mean=data.image_mean,
            image_std=data.image_std,
        )
        objective = Slots(self, config)
        load_parent(objective, parent, model)
        if parent and parent.predictor:
            objective.load_predictor(parent.predictor)
        return Method(objective, start="frozen, with its predictor" if predictor else "frozen", files=files)

    def evaluators(self, run: "RunContext", facts: "RunFacts") -> "list[Evaluator]":
        from ...evaluation.generation.reconstructions import Reconstructions

        return [Reconstructions(run)]
