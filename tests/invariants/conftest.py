"""What every registered objective must satisfy. A new one only needs its row in `SETTINGS`."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from hf_jepa.objectives import OBJECTIVES
from tests.backbones.makers import STOCK, save_parent
from tests.helpers import TINY_PRIOR, TINY_SLOTS, tiny_flags, train_tiny

# For each objective: options that must not depend on how the batch is split, then those that may.
SETTINGS = {
    "lejepa": (
        {"objective.patch_dropout": 0.25, "objective.num_local_views": 1, "max_grad_norm": 0.05},
        {"model.whiten_features": True, "objective.gaussian_blur": True, "objective.solarize": True, "bf16": True},
    ),
    "ijepa": (
        {
            "objective.masks": "blocks",
            "objective.crop_scale": "0.3 1",
            "objective.horizontal_flip": True,
            "max_grad_norm": 0.05,
        },
        {
            "objective.masks": "reference",
            "objective.num_contexts": 2,
            "objective.sigreg_weight": 0.05,
            "model.whiten_patches": True,
            "optim": "muon",
            "objective.color_distortion": 0.5,
            "objective.gaussian_blur": True,
            "bf16": True,
        },
    ),
    "two_views": (
        {"objective.name": "ijepa", "objective.two_views": True, "optim": "adamw", "max_grad_norm": 0.05},
        {"model.whiten_features": True, "objective.masks": "blocks", "objective.gaussian_blur": True, "bf16": True},
    ),
    "vjepa": (
        {"model.num_frames": 4, "objective.masks": "blocks", "objective.crop_scale": "0.3 1", "max_grad_norm": 0.05},
        {
            "objective.masks": "reference",
            "objective.mask_token_per_group": True,
            "objective.group_durations": "0.5:1",
            "objective.predictor_warmup_steps": 5,
            "objective.horizontal_flip": True,
            "objective.color_distortion": 0.5,
            "objective.gaussian_blur": True,
            "bf16": True,
        },
    ),
    "classify": (  # with the mixers and an optimiser that the others do not have
        {
            "model.mixer": "s5 mttt",
            "model.s5_state_size": 8,  # Frequencies reach pi times this, and fp32 must resolve the tolerance there.
            "model.scan_order": "hilbert",
            "model.s5_fusion": True,
            "model.learned_positions": True,
            "optim": "lamb",
            "adam_epsilon": 1e-6,
            "objective.randaugment_ops": 2,
            "objective.label_smoothing": 0.1,
            "objective.layer_decay": 0.5,
            "objective.ema": True,
            "max_grad_norm": 0.05,
        },
        {
            "model.mttt_steps": 2,
            "model.mttt_sgd": True,
            "model.hidden_dropout_prob": 0.1,
            "model.drop_path_rate": 0.2,
            "objective.mixup_alpha": 0.8,
            "objective.label_loss": "sigmoid",
            "gradient_checkpointing": True,
            "bf16": True,
        },
    ),
    "contrastive": (
        {
            "model.num_frames": 4,
            "data.holdout": 0.5,
            "model.architecture": "clip",
            "model.initializer_range": 0.2,  # With less, all clips look alike to it, and rounding decides their ranks.
            "objective.temperature": 1,  # The tolerances are absolute, and are for gradients of this size.
            "objective.slow_frames": 2,
            "objective.patch_dropout": 0.25,
            "objective.freeze_text": False,
            "objective.horizontal_flip": True,
            "adam_epsilon": 1e-6,
            "max_grad_norm": 0.05,
        },
        {
            "model.hidden_act": "quick_gelu",
            "model.drop_path_rate": 0.2,
            "objective.local_loss": False,
            "gradient_checkpointing": True,
            "bf16": True,
        },
    ),
    "slots": (
        TINY_SLOTS
        | {"objective.crop_scale": "0.5 1", "objective.decoded_size": 8, "optim": "adamw", "max_grad_norm": 0.05},
        {"optim": "muon", "objective.horizontal_flip": True, "gradient_checkpointing": True, "bf16": True},
    ),
    "prior": (
        TINY_PRIOR | {"objective.dropout": 0, "objective.views": "ten_crop", "optim": "adamw", "max_grad_norm": 0.05},
        {
            "optim": "muon",
            "objective.dropout": 0.1,
            "objective.head_conditioning": "adaln",
            "objective.num_slots": 3,
            "gradient_checkpointing": True,
            "bf16": True,
        },
    ),
    "adapt": (
        {
            "model.trainable_layers": 1,
            "objective.patch_dropout": 0.5,
            "objective.parent_share": 0.5,
            "objective.keep_parent_if_better": False,
            "adam_epsilon": 1e-6,
            "max_grad_norm": 0.05,
        },
        {
            "model.drop_path_rate": 0.2,
            "objective.color_distortion": 0.5,
            "gradient_checkpointing": True,
            "bf16": True,
        },
    ),
    "distill": (
        {"optim": "adamw", "adam_epsilon": 1e-6, "max_grad_norm": 0.05},
        {"objective.num_images": 0, "objective.color_distortion": 0.5, "optim": "muon", "bf16": True},
    ),
    "resnet": (  # no objective, but an encoder with batch norm
        STOCK["resnet"]
        | {"objective.name": "classify", "objective.ema": True, "ema_momentum": 0.5}
        | {"optim": "adamw", "adam_epsilon": 1e-6, "max_grad_norm": 0.05},
        {"optim": "muon", "gradient_checkpointing": True, "bf16": True},
    ),
    "lejepa_frames": (
        {"objective.name": "lejepa", "model.num_frames": 4, "objective.patch_dropout": 0.25, "max_grad_norm": 0.05}
        | {"model.architecture": "jepa"},
        {"objective.num_local_views": 1, "objective.gaussian_blur": True, "bf16": True},
    ),
    "adapt_clips": (
        {"objective.name": "adapt", "model.num_frames": 4, "model.trainable_layers": 1, "objective.patch_dropout": 0.5}
        | {"objective.keep_parent_if_better": False, "adam_epsilon": 1e-6, "max_grad_norm": 0.05},
        {"objective.color_distortion": 0.5, "gradient_checkpointing": True, "bf16": True},
    ),
}
ON_VIDEOS = ("lejepa_frames", "adapt_clips")
COMPARE_SAMPLES = {"lejepa", "lejepa_frames", "contrastive", "resnet"}  # For these, accumulation is not a larger batch.


@dataclass
class Case:
    data: Path
    settings: dict
    every_option: dict
    compares_samples: bool

    def split(self, processes=1):
        """The batch of 8 in as many passes as leave the loss the same."""
        passes = 1 if self.compares_samples else 2
        return {"per_device_train_batch_size": 8 // processes // passes, "gradient_accumulation_steps": passes}

    def flags(self, out, more=None):
        return tiny_flags(self.data, out, self.settings | (more or {}))

    def train(self, out, more=None):
        return train_tiny(self.data, out, self.settings | (more or {}))


@pytest.fixture(scope="session")
def stock_parent(tmp_path_factory):
    save_parent(folder := tmp_path_factory.mktemp("parent"), "dinov2_with_registers")
    return folder


@pytest.fixture(scope="session", params=[*OBJECTIVES, "resnet", "two_views", *ON_VIDEOS])
def case(request, photos, videos, captioned_videos, text_model, finished_run, slots_run, stock_parent, video_parent):
    settings, every_option = SETTINGS[request.param]
    common = {"objective.name": request.param, "max_steps": 6, "save_steps": 3, "eval_steps": 3}
    objective = OBJECTIVES[(common | settings)["objective.name"]]
    data = videos if objective.media == "video" or request.param in ON_VIDEOS else photos
    if objective.needs_captions:
        data, common = captioned_videos, common | {"objective.text_model": text_model}
    parents = {
        "slots": {"model.init_from": finished_run},
        "prior": {"objective.tokenizer": slots_run},
        "adapt": {"model.init_from": stock_parent},
        "adapt_clips": {"model.init_from": video_parent},
        "distill": {"objective.teacher": stock_parent},
    }
    common |= parents.get(request.param, {})
    return Case(data, common | settings, every_option, request.param in COMPARE_SAMPLES)


@pytest.fixture(scope="session")
def unbroken(case, tmp_path_factory):
    """One process and a global batch of 8."""
    return case.train(tmp_path_factory.mktemp("unbroken"))
