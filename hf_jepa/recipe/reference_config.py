"""Translates YAML configs of Meta's I-JEPA code and of TorchWM into settings that reproduce their behaviour."""

import posixpath
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..backbones.settings import SIZES
from ..common.errors import UsageError
from .schema import all_settings

OWN_SECTIONS = ("meta.", "mask.", "optimization.")

RENAMED = {
    "meta.pred_depth": "objective.predictor_num_hidden_layers",
    "meta.pred_emb_dim": "objective.predictor_hidden_size",
    "meta.use_bfloat16": "bf16",
    "data.batch_size": "per_device_train_batch_size",
    "data.num_workers": "dataloader_num_workers",
    "data.crop_size": "model.image_size",
    "data.crop_scale": "objective.crop_scale",
    "data.use_horizontal_flip": "objective.horizontal_flip",
    "data.use_gaussian_blur": "objective.gaussian_blur",
    "data.val_split": "data.holdout",
    "mask.patch_size": "model.patch_size",
    "mask.num_enc_masks": "objective.num_contexts",
    "mask.num_pred_masks": "objective.num_targets",
    "mask.enc_mask_scale": "objective.context_scale",
    "mask.pred_mask_scale": "objective.target_scale",
    "mask.aspect_ratio": "objective.target_aspect",
    "mask.min_keep": "objective.min_keep",
    "mask.allow_overlap": "objective.allow_overlap",
    "optimization.epochs": "num_train_epochs",
    "optimization.start_lr": "start_learning_rate",
    "optimization.lr": "learning_rate",
    "optimization.final_lr": "final_learning_rate",
    "optimization.weight_decay": "weight_decay",
    "optimization.final_weight_decay": "final_weight_decay",
    "optimization.ipe_scale": "ipe_scale",
    "logging.folder": "output_dir",
    "logging.write_tag": "run_name",
}
# Behaviour that is hard-coded in those trainers, and needs a setting here.
REFERENCE_BEHAVIOUR = {
    "objective.name": "ijepa",
    "objective.masks": "reference",
    "objective.standardize_targets": False,
    "model.patch_initializer_range": 0.02,
    "data.shrink_to": 0,
    "data.image_mean": [0.485, 0.456, 0.406],
    "data.image_std": [0.229, 0.224, 0.225],
}
CIFAR10 = "uoft-cs/cifar10"


def is_reference_config(settings: dict[str, Any]) -> bool:
    return any(key.startswith(OWN_SECTIONS) for key in settings)


@dataclass
class Translation:
    settings: dict[str, Any]
    lines: list[str]

    def report(self) -> str:
        return "\n".join(["Read as a config of Meta's I-JEPA or TorchWM:", *(f"  {line}" for line in self.lines)])


def translate(config: dict[str, Any]) -> Translation:
    left = {key: value for key, value in config.items() if value is not None}
    result = Translation(dict(REFERENCE_BEHAVIOUR), [])

    def take(key: str, kind: Any, default: Any = None) -> Any:
        try:
            return TypeAdapter(kind).validate_python(left.pop(key)) if key in left else default
        except ValidationError as error:
            raise UsageError(f"{key}: {error.errors()[0]['msg'].lower()}, not {config[key]!r:.60}") from error

    def put(theirs: str, **ours: Any) -> None:
        dotted = {key.replace("__", "."): value for key, value in ours.items()}
        result.settings |= dotted
        result.lines.append(f"{theirs} -> {', '.join(f'{key} {_shown(value)}' for key, value in dotted.items())}")

    epochs = take("optimization.epochs", float)
    if epochs:
        left["optimization.epochs"] = epochs
    for theirs, ours in RENAMED.items():
        if theirs in left:
            put(theirs, **{ours: left.pop(theirs)})

    if name := take("meta.model_name", str):
        if (size := name.removeprefix("vit_")) not in SIZES:
            raise UsageError(f"meta.model_name: {name} is none of vit_tiny, vit_small, vit_base, ... vit_giant.")
        put("meta.model_name", model__size=size, objective__predictor_num_attention_heads=SIZES[size].heads)
    if (warmup := take("optimization.warmup", float)) is not None:
        if not epochs:
            raise UsageError("optimization.warmup counts epochs, so it needs optimization.epochs.")
        put("optimization.warmup", warmup_steps=min(warmup / epochs, 0.999999))  # a share of the run
    if ema := take("optimization.ema", tuple[float, float]):
        put("optimization.ema", ema_momentum=ema[0], final_ema_momentum=ema[1])
    if take("data.use_color_distortion", bool):
        put("data.use_color_distortion", objective__color_distortion=take("data.color_jitter_strength", float, 1.0))
    if take("meta.load_checkpoint", bool):
        put("meta.load_checkpoint", resume_from_checkpoint="auto")
    if take("data.dataset", str, "").lower() == "cifar10":
        put("data.dataset", data__train=CIFAR10)
    elif folder := posixpath.join(take("data.root_path", str, ""), take("data.image_folder", str, "")):
        put("data.root_path, data.image_folder", data__train=folder)

    result.lines.append(
        f"as in that code: {', '.join(f'{key} {_shown(value)}' for key, value in REFERENCE_BEHAVIOUR.items())}"
    )
    for key in [key for key, _, _ in all_settings() if key in left]:
        put(key, **{key: left.pop(key)})  # our own keys may stand among theirs
    if left:
        result.lines.append(f"ignored: {', '.join(left)}")
    return result


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
