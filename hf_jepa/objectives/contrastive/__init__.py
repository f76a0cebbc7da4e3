"""Aligning a vision encoder with a text encoder, on captions.

This file has its `objective.*` settings, and imports no torch.
"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ...backbones.architectures import backbone_class
from ...backbones.settings import VIDEO_MODEL_KEYS, VIT_KEYS, ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...evaluation.text.prompts import Prompts
from ...training.settings import TrainingSettings
from ..settings import NEW_HEAD_LR_FACTOR, CpuDefaults, HeadSettings, Inputs, PatchDropoutSettings
from ..shared import small_data

if TYPE_CHECKING:
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ...pretrained.model_kind import Alignment
    from ...pretrained.parent import Parent
    from ..facts import RunFacts
    from ..method import Method

SMALL_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class ContrastiveSettings(AugmentationSettings, PatchDropoutSettings, HeadSettings):
    title = "Contrastive"
    media = None
    needs_captions = takes_any_backbone = True
    summary = (
        "As in [CLIP](https://arxiv.org/abs/2103.00020), each sample and its caption were embedded nearer to each "
        "other than to the rest of their batch."
    )
    cpu = CpuDefaults(steps=1000)

    name: Literal["contrastive"] = setting("contrastive", "The training method.")
    text_model: str = auto(
        SMALL_TEXT_MODEL,
        "Pretrained text encoder, or CLIP model whose text encoder is used: a folder or a Hub id.",
        min_length=1,
    )
    text_pooling: Literal["mean", "first", "own"] = auto(
        "mean", "How the text encoder's output is pooled: the mean token, the first token, or its own `pooler_output`."
    )
    max_text_length: int = auto(77, "Maximum length of a caption, in tokens. Longer captions are truncated.", ge=3)
    freeze_text: bool = auto(True, "Freeze the text encoder, and train only its projection.")
    freeze_vision: bool = setting(
        False, "Freeze the vision encoder from `model.init_from`, and train only its projection."
    )
    text_learning_rate_factor: float = auto(
        1.0, "Learning rate of the text encoder, as a multiple of the vision encoder's.", gt=0
    )
    projection_dim: int = auto(512, "Dimension of the embedding space that vision and text share.", ge=1, le=65_536)
    new_projections: bool = setting(
        False, "Reinitialise the projections and the temperature, instead of taking them from `model.init_from`."
    )
    temperature: float = auto(
        0.07, "Initial temperature of the contrastive loss, by which similarities are divided.", gt=0
    )
    learn_temperature: bool = setting(True, "Learn the temperature of the contrastive loss.")
    local_loss: bool = setting(
        True,
        "Compute on each process only the similarities of its own samples to the global batch, which saves memory.",
    )
    gather_with_grad: bool = setting(
        True, "Backpropagate through the embeddings gathered from other processes, which makes the gradients exact."
    )
    slow_frames: int = auto(
        0,
        "For slow-fast video encoding, the number of frames in the slow pass; the fast pass sees all "
        "`model.num_frames`. 0 encodes each clip once.",
        ge=0,
    )
    prompts: Prompts = setting(
        [], "Prompt templates for zero-shot evaluation, with `{}` for the class name. Default: `a photo of {}`."
    )

    @property
    def compares_samples(self) -> bool:
        return True

    @property
    def freezes_encoder(self) -> bool:
        return self.freeze_vision

    def inputs(self, model: ModelSettings) -> Inputs:
        return Inputs(model.init_from, text_model=self.text_model)

    def prefers_frames(self, model: ModelSettings, parent: "Parent | None") -> bool:
        """A small video transformer learns little from few captions, so only a key or a parent chooses one."""
        if self.slow_frames or self.patch_dropout or any(map(model.is_set, VIDEO_MODEL_KEYS)):
            return False
        if parent and parent.alignment:
            return parent.alignment.time_pooling is not None
        if parent:
            return not parent.backbone.is_video
        return model.architecture == "resnet" or not (model.is_set("architecture") or model.changed(VIT_KEYS))

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        if facts.parent:
            self._inherit(facts.parent)
        self.fill(freeze_text=True)
        if model.frame_by_frame:
            small_data.prefer_resnet(model)
        training.fill(optim="adamw" if model.init_from or not self.freeze_text else "muon")

    def _has_text_of(self, parent: "Parent") -> bool:
        return parent.alignment is not None and _same_place(self.text_model, parent.name)

    def _kept_alignment(self, parent: "Parent") -> "Alignment | None":
        """The parent's projections and temperature, if the run goes on with them."""
        return parent.alignment if self._has_text_of(parent) and not self.new_projections else None

    def _inherit(self, parent: "Parent") -> None:
        self.fill(freeze_text=not self._has_text_of(parent) or self.freeze_vision, text_learning_rate_factor=1.0)
        if alignment := self._kept_alignment(parent):
            tensors, slow_frames = alignment.tensors, alignment.slow_frames
            parent.impose(self, "objective.", {"projection_dim": len(tensors["text_projection.weight"])})
            parent.impose(self, "objective.", {"slow_frames": slow_frames} if slow_frames else {})
            self.fill(temperature=math.exp(-float(tensors["logit_scale"])))
            self.fill(head_learning_rate_factor=1.0 if self.slow_frames == slow_frames else NEW_HEAD_LR_FACTOR)
        self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        from ...pretrained.text_tower import USUAL_LENGTH

        self.fill(
            text_model=SMALL_TEXT_MODEL,
            crop_scale=(1.0, 1.0) if data.native_crop else (0.5, 1.0),
            text_learning_rate_factor=1 / NEW_HEAD_LR_FACTOR,
            head_learning_rate_factor=1.0,
            projection_dim=min(512, model.hidden_size),
            temperature=0.07,
            patch_dropout=0.0,
            slow_frames=0,
        )
        self.resolve_views(model.image_size, data)
        self._check(model, data)
        text = facts.text_model
        assert text is not None
        self.fill(text_pooling=text.stored["text_pooling"], max_text_length=min(USUAL_LENGTH, text.longest))
        if self.max_text_length > text.longest:
            raise UsageError(f"objective.max_text_length: {self.text_model} takes at most {text.longest} tokens.")

    def _check(self, model: ModelSettings, data: DataSettings) -> None:
        is_vit = backbone_class(model).can_drop_tokens
        if not is_vit and model.architecture != "resnet":
            raise UsageError(f"A vision tower is our vision transformer or a resnet, and not a {model.architecture}.")
        if (model.frame_by_frame or not is_vit) and (self.patch_dropout or self.slow_frames):
            raise UsageError(
                "objective.patch_dropout and objective.slow_frames need a transformer that sees all frames."
            )
        if model.whiten_features:
            raise UsageError("model.whiten_features would change what the projection reads. Turn it off.")
        if self.freeze_vision and not model.init_from:
            raise UsageError("objective.freeze_vision would keep random weights. Name an encoder in --model.init_from.")
        if model.factorized and (self.patch_dropout or self.slow_frames):
            raise UsageError("model.factorized cannot go with objective.patch_dropout or objective.slow_frames.")
        if self.slow_frames and not data.is_video:
            raise UsageError("objective.slow_frames is for video.")
        if self.slow_frames and (self.slow_frames >= model.num_frames or self.slow_frames % model.tubelet_size):
            raise UsageError(
                f"objective.slow_frames must be below model.num_frames, {model.num_frames}, and a multiple of "
                f"model.tubelet_size, {model.tubelet_size}."
            )

    def slow_cells(self, model: ModelSettings) -> int:
        """Count the tokens of the slow or only pass. Patch dropout applies to it alone: adapters need a whole grid."""
        return model.cells * (self.slow_frames or model.num_frames) // model.num_frames

    def kept_cells(self, model: ModelSettings) -> int:
        return max(1, math.floor(self.slow_cells(model) * (1 - self.patch_dropout) + 1e-9))

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ...pretrained.text_tower import text_weights
        from ..method import Method, load_parent
        from .objective import Contrastive

        text, parent = facts.text_model, facts.parent
        assert text is not None
        objective = Contrastive(self, model, data, text, pads_fully=training.compiles)
        if not facts.files:  # A resumed run's weights are in its checkpoint.
            objective.model.text_model.load_state_dict(text_weights(self.text_model))
        alignment = self._kept_alignment(parent) if parent else None
        if parent:
            load_parent(objective, parent, model)
            objective.load_alignment(alignment, parent.name)
        start = "with its text encoder and projections" if alignment else "with new projections"
        return Method(objective, start, files=text.files, tokenizer_files=text.tokenizer_files(self.max_text_length))

    def evaluators(self, run: "RunContext", facts: "RunFacts") -> "list[Evaluator]":
        from ...evaluation.text.evaluator import TextScores

        return [*super().evaluators(run, facts), TextScores.for_run(run, run.objective.tokenizer, self.prompts)]


def _same_place(*names: str) -> bool:
    return len({Path(name).expanduser().resolve() for name in names}) == 1
