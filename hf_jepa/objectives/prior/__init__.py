"""The prior: a class-conditional generator of slots, which a slot tokenizer decodes into images.

This file has its `objective.*` settings, and imports no torch.
"""

import json
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import SMALLEST_SHRUNK_SIDE
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import CpuDefaults, Inputs
from ..shared.generator_settings import GeneratorSettings, kept_config

if TYPE_CHECKING:
    from ...data.opening import RunData
    from ...data.reading import ImageReader
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ..facts import RunFacts
    from ..method import FeatureCache, Method
    from .objective import Prior

TOKENIZER_CONFIG = "tokenizer_config.json"
NOISE_DRAWS = 4  # noise samples for each slot in one pass of the transformer
_IN_CONFIG = (
    *("num_slots", "hidden_size", "num_hidden_layers", "num_attention_heads", "dropout", "label_dropout"),
    *("head_hidden_size", "head_layers", "head_conditioning"),
    *("guidance", "guidance_schedule", "sampling_steps"),
)


class PriorSettings(GeneratorSettings):
    title = "Slot prior"
    needs_labels = True
    summary = (
        "As in [Semanticist](https://arxiv.org/abs/2503.08685), a causal transformer draws an image's slots one by one "
        "for a class, each by flow matching, and a decoder draws the image from them."
    )
    cpu = CpuDefaults(steps=1000)

    name: Literal["prior"] = setting("prior", "The training method.")
    tokenizer: str = setting(
        "runs/slots",
        "Slot tokenizer whose slots the prior learns to generate: the output folder or Hub id of a `slots` run.",
        min_length=1,
    )
    dropout: float = setting(0.1, "Dropout probability after the prior's attention layers and MLPs.", ge=0, lt=1)
    label_dropout: float = setting(
        0.1,
        "Fraction of samples that are trained without their class label, which classifier-free guidance needs.",
        ge=0,
        le=1,
    )
    head_hidden_size: int = auto(256, "Hidden size of the prior's flow-matching head, which samples each slot.", ge=1)
    head_layers: int = setting(3, "Number of blocks in the prior's flow-matching head.", ge=1)
    head_conditioning: Literal["concat", "adaln"] = setting(
        "concat",
        "How the prior's head is conditioned on the transformer's output: by concatenation or adaptive LayerNorm.",
    )
    views: Literal["centre", "mirror", "ten_crop"] = setting(
        "centre",
        "Fixed views of each image that the prior trains on: the centre crop, that and its mirror image, or ten "
        "crops and their mirror images.",
    )
    latent_cache: str | None = setting(
        None, "Folder in which the slots of the training images are cached, for this run and later ones.", min_length=1
    )

    guidance: float = auto(
        2.0, "Classifier-free guidance scale for sampling from the prior. 1 turns guidance off.", ge=0
    )
    guidance_schedule: Literal["linear", "constant"] = setting(
        "linear", "Schedule of the guidance scale over an image's slots. `linear` rises from 1 to `objective.guidance`."
    )
    sampling_temperature: float = auto(
        1.0, "Temperature for sampling from the prior, which scales the injected noise.", ge=0
    )
    eval_samples: int = setting(
        200,
        "Number of images generated in each evaluation, rounded up to the same number for each class.",
        ge=2,
        le=10**5,
    )
    feature_network: str | None = setting(
        None,
        "Feature network for the Fréchet distance of generated images: `inception` (FID), or an image model.",
        min_length=1,
    )
    real_statistics: str | None = setting(
        None,
        "A `.npz` file with the `mu` and `sigma` of real images' features, for the Fréchet distance. Default: "
        "computed from training images.",
    )

    def inputs(self, model: ModelSettings) -> Inputs:
        if model.init_from:
            raise UsageError("A prior's encoder is that of --objective.tokenizer. Leave model.init_from out.")
        return Inputs(self.tokenizer)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        super().resolve(model, data, facts)
        tokenizer = json.loads(_tokenizer_config(facts))
        self.fill(num_slots=tokenizer["num_slots"], head_hidden_size=self.hidden_size, sampling_steps=25)
        self.fill(guidance=2.0 if self.label_dropout else 1.0, sampling_temperature=1.0)
        if not data.native_crop:
            data.fill(shrink_to=max(SMALLEST_SHRUNK_SIDE, 2 * model.image_size))
        if self.num_slots > tokenizer["num_slots"]:
            raise UsageError(f"objective.num_slots: the tokenizer has only {tokenizer['num_slots']}.")
        taken = [tokenizer["encoder_config"]["image_size"], tokenizer["image_mean"], tokenizer["image_std"]]
        if [model.image_size, data.image_mean, data.image_std] != taken:
            raise UsageError(
                "model.image_size, data.image_mean and data.image_std are the tokenizer's. Leave them out."
            )
        if self.guidance != 1 and not self.label_dropout:
            raise UsageError("objective.guidance needs a prior that knows no class too. Raise objective.label_dropout.")
        if self.latent_cache:
            data.check_outside(Path(self.latent_cache).expanduser(), "objective.latent_cache")
        if self.latent_cache and data.native_crop:
            raise UsageError("data.native_crop cuts a new window each time, so it cannot go with a latent cache.")
        if self.real_statistics and not self.feature_network:
            raise UsageError("objective.real_statistics needs the --objective.feature_network that they are of.")

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ...models.slot_prior import JepaSlotPriorConfig
        from ..method import Method, load_parent
        from .objective import Prior

        classes, tokenizer = facts.targets.names, _tokenizer_config(facts)
        config = JepaSlotPriorConfig(
            **{key: getattr(self, key) for key in _IN_CONFIG},
            temperature=self.sampling_temperature,
            tokenizer_config=json.loads(tokenizer),
            id2label=dict(enumerate(classes)),
            label2id={name: number for number, name in enumerate(classes)},
        )
        objective = Prior(self, config)
        if facts.parent:
            load_parent(objective, facts.parent, model)
            objective.exported.tokenizer.load_state_dict(facts.parent.tokenizer.state_dict())
        cache = partial(self._latent_cache, objective, getattr(training, "dry_run", False))
        return Method(objective, start="frozen", files={TOKENIZER_CONFIG: tokenizer}, feature_cache=cache)

    def _latent_cache(
        self, objective: "Prior", dry_run: bool, reader: "ImageReader", data: "RunData"
    ) -> "FeatureCache | None":
        from ...common.console import say

        if self.latent_cache and data.size is None:
            raise UsageError("objective.latent_cache cannot go with a stream. Leave it out.")
        if self.latent_cache and dry_run:
            say("The latent cache is not built in a dry run, so steps are timed without it.")
        return objective.use_cache(reader) if self.latent_cache and not dry_run else None

    def evaluators(self, run: "RunContext", facts: "RunFacts") -> "list[Evaluator]":
        from ...evaluation.generation.samples import Samples

        side = json.loads(_tokenizer_config(facts))["decoded_size"]
        return [Samples(run, facts.targets.names, self.eval_samples, side, self.feature_network, self.real_statistics)]


def _tokenizer_config(facts: "RunFacts") -> str:
    if facts.parent is None:
        return facts.files[TOKENIZER_CONFIG]
    if facts.parent.tokenizer is None:
        raise UsageError(f"objective.tokenizer: {facts.parent.name} is no export of --objective.name slots.")
    return kept_config(facts.parent.tokenizer.config)
