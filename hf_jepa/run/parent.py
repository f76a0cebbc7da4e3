"""Starting from a pretrained model (the parent): the settings that it decides, and the parts that a run uses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.parent import Parent
from ..common.errors import UsageError
from ..objectives import objective_after
from ..recipe.schema import Recipe

PARENT_FOLDER = "encoder"
PARENT_SHARE = 1 / 3  # of `max_minutes`
SHARED_WITH_PARENT = (  # prefixes of the keys that a parent's pretraining run shares
    *("data.", "model.", "seed", "hub_license", "save_", "report_to", "disable_tqdm"),
    *("per_device_", "gradient_", "bf16", "fp16", "torch_compile", "num_threads", "dataloader_"),
)


def inherit_settings(recipe: Recipe, parent: Parent) -> Parent:
    """Fill in the settings that `parent` decides, and return it without the parts that the run cannot use."""
    model, config = recipe.model, parent.encoder.config
    if parent.backbone.is_video and not recipe.data.is_video:
        advice = "--objective.name vjepa" if recipe.objective.media else "--data.media video"
        raise UsageError(f"{parent.name} is a video model. Pass {advice}.")
    if recipe.data.is_video and config.num_channels != 3:
        raise UsageError(f"Video has three channels, and {parent.name} takes {config.num_channels}.")
    if not recipe.objective.is_set("name"):
        recipe.objective = objective_after(parent.objective, recipe.objective)
    if parent.tokenizer and recipe.model.init_from:
        parent = replace(parent, tokenizer=None, left_out=[*parent.left_out, "its slots and decoder"])
    if (
        parent.predictor
        and not parent.tokenizer
        and not (recipe.objective.keeps_predictor and recipe.data.is_video == parent.backbone.is_video)
    ):
        parent = replace(parent, predictor=None, left_out=[*parent.left_out, "its predictor"])
    if parent.alignment and not recipe.objective.needs_captions:
        parent = replace(parent, alignment=None, left_out=[*parent.left_out, "its text encoder"])

    fixed, defaults = parent.backbone.as_settings(recipe.data)
    parent.impose(model, "model.", fixed)
    # DINOv2's table is for 518 px, and its processor crops 224.
    crop = parent.processor.get("crop_size") if parent.processor.get("do_center_crop") else None
    side = crop.get("height") if isinstance(crop, dict) else crop
    if isinstance(side, int) and side % parent.backbone.stride == 0:
        model.fill(image_size=side)
    model.fill(**defaults)

    _inherit_pixels(recipe, parent)
    recipe.objective.inherit(parent)
    if recipe.hub_license == "unknown":
        recipe.hub_license = parent.lineage.licence
    return parent


def _inherit_pixels(recipe: Recipe, parent: Parent) -> None:
    data, processor = recipe.data, parent.processor
    parent.impose(data, "data.", {"num_channels": parent.encoder.config.num_channels})
    if processor.get("do_normalize") is False:
        data.fill(image_mean=[0.0], image_std=[1.0])
    for key in ("image_mean", "image_std"):
        if values := processor.get(key):
            data.fill(**{key: values if isinstance(values, list) else [values]})
    if data.is_video:
        data.read_videos_like(processor)
    elif window := processor.get("intensity_window"):
        data.fill(intensity_window=tuple(window))


def describe_start(recipe: Recipe, parent: Parent) -> str:
    """The plan's line about the parent."""
    head = recipe.objective.describe_start(parent)
    left_out = f"; left out: {', '.join(parent.left_out)}" if parent.left_out else ""
    return f"{parent.name}, {head}{left_out}; licence: {parent.lineage.licence}"


def parent_recipe(recipe: Recipe, asked: dict[str, Any], folder: Path) -> Recipe:
    """The recipe that pretrains a parent where none is named. `asked` are the settings that the user gave."""
    shared = {key: value for key, value in asked.items() if key.startswith(SHARED_WITH_PARENT)}
    shared |= {"max_minutes": recipe.max_minutes * PARENT_SHARE} if recipe.max_minutes else {}
    own = recipe.objective.pretraining_settings() | {"output_dir": folder}
    own |= {"resume_from_checkpoint": "auto"} if recipe.resume_from_checkpoint else {}
    own |= {"mirror_url": f"{recipe.mirror_url.rstrip('/')}/{PARENT_FOLDER}"} if recipe.mirror_url else {}
    return Recipe.from_layers(shared | own)
