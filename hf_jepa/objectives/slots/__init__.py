"""The slot tokenizer: turns a frozen encoder's features into ordered latent vectors (slots), and those into images.

This file has its `objective.*` settings, and imports no torch.
"""

from typing import TYPE_CHECKING, Any, Literal, cast

from ...backbones.settings import ModelSettings, nearest_divisor
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import Budget
from ..shared.generator_settings import GeneratorSettings

if TYPE_CHECKING:
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ...pretrained.parent import Parent
    from ...training.objective import Objective
    from .objective import Slots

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
    cpu_steps = 1500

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

    _decoder_grid: int = 4

    def pretraining_settings(self) -> dict[str, Any]:
        return {"objective.name": "ijepa"} | ({"max_steps": self.encoder_steps} if self.encoder_steps else {})

    def inherit(self, parent: "Parent") -> None:
        if parent.predictor:
            self.keep_config(PREDICTOR_CONFIG, parent.predictor.config)

    def describe_start(self, parent: "Parent") -> str:
        return "frozen, with its predictor" if parent.predictor else "frozen"

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        super().prefer(training, model, budget)
        self.fill(num_slots=16 if budget.has_gpu else 8)
        self._decoder_grid = 16 if budget.has_gpu else 4

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        super().resolve(model, data)
        self.fill(crop_scale=(1.0, 1.0), decoded_size=min(LARGEST_AUTO_SIZE, model.image_size), sampling_steps=20)
        self.fill(decoder_patch_size=nearest_divisor(self.decoded_size, min(8, self.decoded_size / self._decoder_grid)))
        self.resolve_views(model.image_size, data)
        if self.decoded_size % self.decoder_patch_size or self.decoded_size > model.image_size:
            raise UsageError(
                f"objective.decoded_size {self.decoded_size} must be a multiple of objective.decoder_patch_size "
                f"{self.decoder_patch_size}, up to model.image_size {model.image_size}."
            )

    def tokens_per_sample(self, model: ModelSettings) -> int:
        """Estimate a sample's memory use, as the number of encoder tokens that would cost the same."""
        tokens = (self.decoded_size // self.decoder_patch_size) ** 2 + 2 * self.num_slots
        return 1 + 2 * tokens * self.num_hidden_layers * self.hidden_size // (
            model.num_hidden_layers * model.hidden_size
        )

    def build(self, model: ModelSettings, data: DataSettings) -> "Slots":
        from ...backbones.vit.backbone import vit_config
        from ...models.slot_tokenizer import JepaSlotTokenizerConfig
        from .objective import Slots

        predictor = self.kept_config(PREDICTOR_CONFIG)
        config = JepaSlotTokenizerConfig(
            **{key: getattr(self, key) for key in _IN_CONFIG},
            encoder_config=vit_config(model, data),
            predictor_config=predictor and predictor | {"grid_size": model.grid_size},
            image_mean=data.image_mean,
            image_std=data.image_std,
        )
        return Slots(self, config)

    def evaluators(self, run: "RunContext") -> "list[Evaluator]":
        from ...evaluation.generation.reconstructions import Reconstructions

        return [Reconstructions(run)]

    def take_weights(self, objective: "Objective", parent: "Parent") -> None:
        from ...models.positions import resize_table

        if predictor := cast(Any, objective).exported.predictor:
            stored, side = dict(parent.predictor.state_dict()), predictor.config.grid_size
            predictor.load_state_dict(
                stored | {"position_embeddings": resize_table(stored["position_embeddings"], side, side)}
            )
