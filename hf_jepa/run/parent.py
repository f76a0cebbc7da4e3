"""Starting from a pretrained model (the parent): the settings that it decides, and the parts that a run uses."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.settings import FRAMES_OF_A_CLIP, ModelSettings
from ..common.errors import UsageError
from ..common.settings import listed
from ..data.survey import peek_at_channels
from ..data.table import SampleTable
from ..objectives import objective_after
from ..pretrained.parent import Parent
from ..recipe.schema import Recipe
from .plan import check_backbone

PARENT_FOLDER = "encoder"
PARENT_SHARE = 1 / 3  # of `max_minutes`
SHARED_WITH_PARENT = (  # prefixes of the keys that a parent's pretraining run shares
    *("data.", "model.", "seed", "hub_license", "save_", "report_to", "disable_tqdm"),
    *("per_device_", "gradient_", "bf16", "fp16", "torch_compile", "num_threads", "dataloader_"),
)


def inherit_settings(recipe: Recipe, parent: Parent, images: SampleTable | None) -> Parent:
    """Fill in the settings that `parent` decides, and return it as the run can use it on `images`."""
    model, config = recipe.model, parent.encoder.config
    if parent.backbone.is_video and not recipe.data.is_video:
        advice = "--objective.name vjepa" if recipe.objective.media else "videos as --data.train, or --data.media video"
        raise UsageError(f"{parent.name} is a video model. Pass {advice}.")
    if recipe.data.is_video and config.num_channels != 3:
        raise UsageError(f"Video has three channels, and {parent.name} takes {config.num_channels}.")
    if not recipe.objective.is_set("name"):
        recipe.objective = objective_after(
            parent.objective,
            parent.backbone.can_drop_tokens,
            parent.backbone.is_video,
            recipe.data.is_video,
            recipe.objective,
        )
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
    if parent.alignment:
        recipe.objective.fill(text_model=parent.name)

    if recipe.data.is_video:
        _choose_frames_or_clips(recipe, parent)
    if recipe.objective.inputs(model).teacher:
        parent = _cut_for_student(parent, model)
    fixed, defaults = parent.backbone.as_settings(recipe.data)
    parent.impose(model, "model.", fixed)
    check_backbone(recipe)
    if not recipe.objective.fits_to_parent:
        model.fill(image_size=parent.image_size)
    model.fill(**{key: value for key, value in defaults.items() if key != "image_size"})

    return _inherit_pixels(recipe, parent, images)


def _choose_frames_or_clips(recipe: Recipe, parent: Parent) -> None:
    objective, model, config = recipe.objective, recipe.model, parent.encoder.config
    model.fill(frame_by_frame=objective.prefers_frames(model, parent))
    if model.frame_by_frame and parent.clips and (parent.alignment or not objective.needs_captions):
        model.fill(num_frames=parent.clips["num_frames"])
    if parent.alignment and parent.alignment.time_pooling:
        model.fill(time_pooling=parent.alignment.time_pooling)
    if not parent.backbone.is_video:
        if objective.reads_frames:
            parent.impose(model, "model.", {"frame_by_frame": True})
        return
    parent.impose(model, "model.", {"frame_by_frame": False})
    if objective.reads_frames and not (objective.fits_to_parent and config.is_stock and not config.factorized):
        raise UsageError(
            f"{objective.name} cannot start from {parent.name}, which is a video model. Only one like V-JEPA 2 can be "
            "adapted. Any can go on with --objective.name vjepa, or be an --objective.teacher."
        )
    if objective.reads_frames:  # Its own number would cost too much to try on a CPU.
        model.fill(num_frames=FRAMES_OF_A_CLIP)


def _cut_for_student(parent: Parent, model: ModelSettings) -> Parent:
    """Leave out the blocks beyond `model.num_hidden_layers`. Only a teacher can make up for them."""
    extra = len(parent.backbone.blocks()) - model.num_hidden_layers
    if extra <= 0 or not model.is_set("num_hidden_layers"):
        return parent
    encoder = parent.backbone.first_blocks(model.num_hidden_layers)
    return replace(parent, encoder=encoder, left_out=[*parent.left_out, f"the last {extra} of its blocks"])


def _inherit_pixels(recipe: Recipe, parent: Parent, images: SampleTable | None) -> Parent:
    """Read pixels as the parent does. An RGB parent is given a stem for any other bands, with their own statistics."""
    data, processor, channels = recipe.data, parent.processor, parent.encoder.config.num_channels
    if not data.is_video:
        data.fill(bands=processor.get("bands", []))
    if channels == 3 and not data.is_video:
        found, is_deep = (3, False) if images is None else peek_at_channels(images, data)
        data.fill(num_channels=found)
        if data.num_channels != 3:
            return replace(parent, encoder=parent.backbone.with_bands(data.num_channels, data.starts_with_rgb))
        is_new_scale = is_deep and not (data.intensity_window or processor.get("high_precision"))
        if data.bands != processor.get("bands", []) or (is_new_scale and recipe.objective.fits_to_parent):
            return parent
    parent.impose(data, "data.", {"num_channels": channels})
    if processor.get("do_normalize") is False:
        data.fill(image_mean=[0.0], image_std=[1.0])
    for key in ("image_mean", "image_std"):
        if values := processor.get(key):
            data.fill(**{key: list(listed(values))})
    if data.is_video:
        data.read_videos_like(processor)
    elif window := processor.get("intensity_window"):
        data.fill(intensity_window=tuple(window))
    return parent


def describe_start(recipe: Recipe, parent: Parent, head: str) -> str:
    """The plan's line about the parent. `head` is the `Method.start`."""
    unused = [] if recipe.objective.fits_to_parent else parent.left_out  # Its export has all that `AutoModel` loads.
    left_out = f"; left out: {', '.join(unused)}" if unused else ""
    return f"{parent.name}, {head}{left_out}; licence: {parent.lineage.licence}"


def parent_recipe(recipe: Recipe, asked: dict[str, Any], folder: Path) -> Recipe:
    """The recipe that pretrains a parent where none is named. `asked` are the settings that the user gave."""
    shared = {key: value for key, value in asked.items() if key.startswith(SHARED_WITH_PARENT)}
    if recipe.max_minutes:
        shared["max_minutes"] = recipe.max_minutes * PARENT_SHARE
    own = recipe.objective.inputs(recipe.model).pretraining | {"output_dir": folder}
    if recipe.resume_from_checkpoint:
        own["resume_from_checkpoint"] = "auto"
    if recipe.mirror_url:
        own["mirror_url"] = f"{recipe.mirror_url.rstrip('/')}/{PARENT_FOLDER}"
    return Recipe.from_layers(shared | own)
