"""Aligning a vision encoder with a text encoder, on captions.

This file has its `objective.*` settings, and imports no torch.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...common.settings import auto, setting
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...evaluation.text.prompts import Prompts
from ...training.settings import TrainingSettings
from ..settings import NEW_HEAD_LR_FACTOR, Budget, HeadSettings, PatchDropoutSettings

if TYPE_CHECKING:
    from ...evaluation.evaluator import Evaluator
    from ...evaluation.run_context import RunContext
    from ...hub.lineage import Lineage
    from ...pretrained.parent import Parent
    from ...pretrained.text_tower import TextTower
    from ...training.objective import Objective
    from .objective import Contrastive

SMALL_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class ContrastiveSettings(AugmentationSettings, PatchDropoutSettings, HeadSettings):
    title = "Contrastive"
    media = None
    needs_captions = True
    summary = (
        "As in [CLIP](https://arxiv.org/abs/2103.00020), each sample and its caption were embedded nearer to each "
        "other than to the rest of their batch."
    )
    cpu_steps = 1000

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

    _is_resumed: bool = False
    _keeps_alignment: bool = False
    _pads_fully: bool = False

    @property
    def compares_samples(self) -> bool:
        return True

    @property
    def freezes_encoder(self) -> bool:
        return self.freeze_vision

    @property
    def pads_fully(self) -> bool:
        return self._pads_fully

    @property
    def text_tower(self) -> "TextTower":
        from ...pretrained.text_tower import TextTower

        self._files = self._files or TextTower.open(self.text_model).files
        return TextTower(self._files)

    @property
    def text_lineage(self) -> "Lineage":
        return self.text_tower.lineage

    def tokenizer_files(self) -> dict[str, str]:
        return self.text_tower.tokenizer_files(self.max_text_length)

    def restore_files(self, files: Mapping[str, str]) -> None:
        super().restore_files(files)
        self._is_resumed = True

    def inherit(self, parent: "Parent") -> None:
        if parent.alignment:
            self.fill(text_model=parent.name)
        has_its_text = parent.alignment is not None and _same_place(self.text_model, parent.name)
        self.fill(freeze_text=not has_its_text or self.freeze_vision, text_learning_rate_factor=1.0)
        self._keeps_alignment = has_its_text and not self.new_projections
        if parent.alignment and self._keeps_alignment:
            tensors, slow_frames = parent.alignment.tensors, parent.alignment.slow_frames
            parent.impose(self, "objective.", {"projection_dim": len(tensors["text_projection.weight"])})
            parent.impose(self, "objective.", {"slow_frames": slow_frames} if slow_frames else {})
            self.fill(temperature=math.exp(-float(tensors["logit_scale"])))
            self.fill(head_learning_rate_factor=1.0 if self.slow_frames == slow_frames else NEW_HEAD_LR_FACTOR)
        self.fill(head_learning_rate_factor=NEW_HEAD_LR_FACTOR)

    def describe_start(self, parent: "Parent") -> str:
        return "with its text encoder and projections" if self._keeps_alignment else "with new projections"

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        self.fill(freeze_text=True)
        training.fill(optim="adamw" if model.init_from or not self.freeze_text else "muon")
        self._pads_fully = training.compiles

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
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
        text = self.text_tower
        self.fill(text_pooling=text.stored["text_pooling"], max_text_length=min(USUAL_LENGTH, text.longest))
        if self.max_text_length > text.longest:
            raise UsageError(f"objective.max_text_length: {self.text_model} takes at most {text.longest} tokens.")

    def _check(self, model: ModelSettings, data: DataSettings) -> None:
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

    def tokens_per_sample(self, model: ModelSettings) -> int:
        text = 0 if self.freeze_text else self.max_text_length
        return self.kept_cells(model) + model.cells * bool(self.slow_frames) + text

    def build(self, model: ModelSettings, data: DataSettings) -> "Contrastive":
        from ...pretrained.text_tower import text_weights
        from .objective import Contrastive

        objective = Contrastive(self, model, data, self.text_tower)
        if not self._is_resumed:
            objective.model.text_model.load_state_dict(text_weights(self.text_model))
        return objective

    def evaluators(self, run: "RunContext") -> "list[Evaluator]":
        from ...evaluation.text.evaluator import TextScores

        return [*super().evaluators(run), TextScores.for_run(run, run.objective.tokenizer, self.prompts)]

    def take_weights(self, objective: "Objective", parent: "Parent") -> None:
        model = cast(Any, objective).model
        stored = dict(parent.alignment.tensors) if parent.alignment and self._keeps_alignment else {}
        stored.pop("logit_scale", None)  # It has become `temperature`.
        if model.fast and model.fast.embeddings:  # Both passes start alike.
            model.fast.embeddings.load_state_dict(model.vision_model.embeddings.state_dict())
            model.fast.projection.weight.data.copy_(
                stored.get("visual_projection.weight", model.fast.projection.weight)
            )
        own = model.state_dict()
        if misfits := [name for name, tensor in stored.items() if name not in own or own[name].shape != tensor.shape]:
            raise UsageError(
                f"{misfits[0]} of {parent.name} does not fit this run. Keep its model.num_frames, model.image_size and "
                "objective.freeze_vision, or pass --objective.new_projections."
            )
        model.load_state_dict(stored, strict=False)


def _same_place(*names: str) -> bool:
    return len({Path(name).expanduser().resolve() for name in names}) == 1
