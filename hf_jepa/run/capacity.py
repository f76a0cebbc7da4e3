"""Refusing sizes that cannot fit in the machine's memory, before anything of that size is made.

Every estimate here is far below the true need, so that a run that could work is never refused.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..backbones.architectures import backbone_class
from ..backbones.whitening import MIN_IMAGES as WHITENING_IMAGES
from ..common.errors import UsageError
from ..common.machine import Machine, check_workers
from ..data.survey import Survey
from ..recipe.schema import Recipe

FLOAT_BYTES = 4
OVERESTIMATE = 128  # The rough guess at activations is cautious, but never by this factor.
MAX_THREADS_PER_CORE = 512

BATCH, SIDE, FRAMES = "per_device_train_batch_size", "model.image_size", "model.num_frames"
# The keys for the width, depth and MLP width of each network that a recipe can have. An absent key counts as 1.
ENCODER = ("model.hidden_size", "model.num_hidden_layers", "model.intermediate_size")
HEADS = [
    (
        "objective.predictor_hidden_size",
        "objective.predictor_num_hidden_layers",
        "objective.predictor_intermediate_size",
    ),
    ("objective.hidden_size", "objective.num_hidden_layers", ""),
    ("objective.head_hidden_size", "objective.head_layers", ""),
    ("objective.projector_hidden_size", "", "objective.projector_output_size"),
]
# Each sample brings at least this many values.
PER_SAMPLE = ("objective.num_targets", "objective.num_contexts")
# Ordinary values, by the end of a key's name. The key that is furthest above its own is blamed.
ORDINARY = {"image_size": 224, "num_frames": 16, "layers": 12, "hidden_size": 768, "intermediate_size": 4096, "": 256}


class Need(NamedTuple):
    what: str
    least_bytes: float
    keys: tuple[str, ...]  # which it grows with


def check_capacity(recipe: Recipe, survey: Survey, machine: Machine, activations: float = 0) -> None:
    """Refuse a recipe that cannot fit, and name the key to lower. Values that are still "auto" count as 1.

    `activations` is a rough guess at the bytes that one forward pass keeps, once the shapes are known.
    """
    if machine.all_memory is None:
        return
    sizes = {key: value for key, value in recipe.flat().items() if type(value) is int}
    forward_pass = Need("one forward pass", activations / OVERESTIMATE, (BATCH, SIDE, FRAMES, *ENCODER))
    for need in (*_needs(recipe, sizes, survey, machine), forward_pass):
        if need.least_bytes > machine.all_memory:
            key = max(need.keys, key=lambda key: sizes.get(key, 0) / _ordinary(key))
            raise UsageError(
                f"{key} {sizes[key]:,} is too large for this machine: {need.what} would take at least "
                f"{need.least_bytes / 1e9:,.0f} GB, and it has {machine.all_memory / 1e9:,.0f} GB. Lower --{key}."
            )
    check_workers(recipe.dataloader_num_workers, "dataloader_num_workers")
    if sizes.get("num_threads", 1) > MAX_THREADS_PER_CORE * machine.cores:
        raise UsageError(
            f"num_threads {recipe.num_threads:,} is too many for {machine.cores} cores. Lower --num_threads."
        )


def _needs(recipe: Recipe, sizes: dict[str, int], survey: Survey, machine: Machine) -> Iterator[Need]:
    batch, side, frames = (sizes.get(key, 1) for key in (BATCH, SIDE, FRAMES))
    pixels = frames * len(survey.mean) * side**2
    yield Need("the pixels of one batch", batch * pixels * FLOAT_BYTES, (BATCH, SIDE, FRAMES))
    if recipe.model.whiten_patches or recipe.model.whiten_features:
        images = min(WHITENING_IMAGES, survey.num_available or 1)
        yield Need("the images that whitening is estimated from", images * pixels, (SIDE,))

    for keys in (ENCODER, *HEADS):
        width, depth, mlp = (sizes.get(key, 1) for key in keys)
        if keys == ENCODER and not backbone_class(recipe.model).can_drop_tokens:  # Only its last block need be so wide.
            depth = mlp = 1
        is_trained = recipe.max_steps > 0 and not (keys == ENCODER and recipe.objective.freezes_encoder)
        # Every process builds all weights. FSDP2 shards the gradients and the optimiser's moment.
        copies = 1 + is_trained * 2 / machine.processes
        yield Need("the weights", depth * width * (width + 2 * mlp) * copies * FLOAT_BYTES, keys)

    for key in PER_SAMPLE:
        yield Need("one batch", batch * sizes.get(key, 1) * FLOAT_BYTES, (BATCH, key))


def _ordinary(key: str) -> int:
    return next(value for ending, value in ORDINARY.items() if key.endswith(ending))
