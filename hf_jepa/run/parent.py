"""Going on from another model: the settings that it decides, and its weights in a new objective."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones.mixer_settings import MIXER_KEYS
from ..backbones.parent import Parent
from ..backbones.settings import SIZES
from ..common.errors import UsageError
from ..models.positions import resize_table
from ..objectives import OBJECTIVES, unnamed_objective
from ..objectives.custom.settings import CustomSettings
from ..recipe.schema import Recipe
from ..training.objective import Objective

FIXED_KEYS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "patch_size")
MOST_AUTO_FRAMES = 16  # The released 64 are for a cluster.
TABLE = "position_embeddings"


def inherit_settings(recipe: Recipe, parent: Parent) -> Parent:
    """Returns the part of `parent` that the run can use."""
    model, config = recipe.model, parent.encoder.config
    if parent.is_video and not recipe.data.is_video:
        advice = "--objective.name vjepa" if recipe.objective.media else "--data.media video"
        raise UsageError(f"{parent.name} is a video model. Pass {advice}.")
    if recipe.data.is_video and config.num_channels != 3:
        raise UsageError(f"Video has three channels, and {parent.name} takes {config.num_channels}.")
    if not recipe.objective.is_set("name"):
        given = {key: value for key, value in recipe.objective if recipe.objective.is_set(key)}
        recipe.objective = OBJECTIVES[unnamed_objective(given, parent.objective != "lejepa")](**given)
    if parent.tokenizer and recipe.model.init_from:
        parent = replace(parent, tokenizer=None, left_out=[*parent.left_out, "its slots and decoder"])
    if (
        parent.predictor
        and not parent.tokenizer
        and not (recipe.objective.keeps_predictor and recipe.data.is_video == parent.is_video)
    ):
        parent = replace(parent, predictor=None, left_out=[*parent.left_out, "its predictor"])
    if parent.alignment and not recipe.objective.needs_captions:
        parent = replace(parent, alignment=None, left_out=[*parent.left_out, "its text encoder"])

    shape = (config.hidden_size, config.num_hidden_layers)
    size = min(SIZES, key=lambda name: (abs(SIZES[name].width - shape[0]), abs(SIZES[name].depth - shape[1])))
    fixed = {key: getattr(config, key) for key in (*FIXED_KEYS, "layer_norm_eps")}
    fixed |= {"size": size, "architecture": _architecture(config)}
    model.fill(hidden_act=config.hidden_act, learned_positions=config.clip_embeddings)
    fixed |= {key: getattr(config, key) for key in MIXER_KEYS} | {"mixer": list(config.mixer)}
    if parent.is_video:
        fixed |= {key: getattr(config, key) for key in ("tubelet_size", "positions", "factorized")}
        model.fill(
            num_frames=min(config.num_frames, max(1, MOST_AUTO_FRAMES // config.tubelet_size) * config.tubelet_size)
        )
    elif recipe.data.is_video:
        fixed |= {"positions": "image", "factorized": False}
    parent.impose(model, "model.", fixed)
    # DINOv2's table is for 518 px, and its processor crops 224.
    crop = parent.processor.get("crop_size") if parent.processor.get("do_center_crop") else None
    side = crop.get("height") if isinstance(crop, dict) else crop
    model.fill(image_size=side if isinstance(side, int) and side % config.patch_size == 0 else config.image_size)

    _inherit_pixels(recipe, parent)
    recipe.objective.inherit(parent)
    if recipe.hub_license == "unknown":
        recipe.hub_license = parent.lineage.licence
    return parent


def _architecture(config: Any) -> str:
    if config.clip_embeddings:
        return "clip"
    return "dinov2" if config.layer_scale else "vit" if config.class_token else "jepa"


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


def build_on(parent: Parent, recipe: Recipe) -> Objective:
    settings, model, data = recipe.objective, recipe.model, recipe.data
    if model.whiten_features and parent.objective == "lejepa":  # Its whitening would hide a collapse, and is redone.
        parent.encoder.layernorm.reset_parameters()
    if isinstance(settings, CustomSettings):  # which may copy its encoder to anywhere
        return settings.build(model, data, lambda encoder: encoder.load_state_dict(_fitted(parent.encoder, encoder)))
    objective = settings.build(model, data)
    load_weights(objective, parent)
    settings.take_weights(objective, parent)
    return objective


def load_weights(objective: Objective, parent: Parent) -> None:
    """Into the trained networks and their averages alike."""
    exports = objective.exports()
    for name, source in (("", parent.encoder), ("predictor", parent.predictor)):
        if source is not None and name in exports:
            twins = next((pair for pair in objective.ema_pairs() if exports[name] in pair), [exports[name]])
            models = [cast(Any, twin).base_model for twin in twins]  # of a classifier, its encoder
            tensors = _fitted(source, models[0])
            for model in models:
                model.load_state_dict(tensors)


def describe(recipe: Recipe, parent: Parent) -> str:
    """For the plan."""
    head = recipe.objective.describe_start(parent)
    left_out = f"; left out: {', '.join(parent.left_out)}" if parent.left_out else ""
    return f"{parent.name}, {head}{left_out}; licence: {parent.lineage.licence}"


def _fitted(source: Any, model: Any) -> dict[str, Tensor]:
    """`source`'s tensors for `model`'s resolution and length, and for video if `source` is for images."""
    tensors, config = dict(source.state_dict()), model.config
    for name, wanted in model.state_dict().items():
        stored = tensors.get(name)
        if name.endswith(TABLE) and hasattr(source.config, "grid"):
            tensors[name] = source.config.resized(stored, config.grid)
        elif name.endswith(TABLE):
            tensors[name] = resize_table(tensors[name], config.grid_size, config.grid_size)
        elif name.endswith("time_embeddings"):
            times = torch.zeros_like(wanted) if stored is None else stored
            tensors[name] = F.interpolate(times.transpose(1, 2), wanted.shape[1], mode="linear").transpose(1, 2)
        elif wanted.ndim == 5 and tensors[name].ndim == 4:  # A tubelet is then read as the mean of its frames.
            tensors[name] = tensors[name].unsqueeze(2).expand_as(wanted) / config.tubelet_size
    return tensors
