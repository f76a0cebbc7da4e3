"""Choosing the largest batch that fits a device's memory."""

import math

from ..objectives.facts import RunFacts
from ..recipe.schema import Recipe
from ..training.devices import wants_fsdp

CPU_SHARE, GPU_SHARE = 0.5, 0.7  # of the memory. Caches and the libraries need the rest.
BYTES_PER_VALUE = 128  # of a token in a block: twice what a transformer keeps of it in fp32
BYTES_PER_WEIGHT = 24  # with its gradient, two moments, an average and copies
SAFETY = 2  # A run that comes within this factor of its memory by the rough guess is rehearsed.


def batch_that_fits(recipe: Recipe, facts: RunFacts, wanted: int) -> int:
    """`wanted`, which is a power of two, or else the largest one below it that fits."""
    machine, sizes = facts.machine, [wanted >> halvings for halvings in range(wanted.bit_length())]
    room = machine.memory * (GPU_SHARE if machine.has_gpu else CPU_SHARE)
    weights = BYTES_PER_WEIGHT * 12 * recipe.model.hidden_size**2 * recipe.model.num_hidden_layers
    guesses = {size: weights + size * rough_bytes_per_sample(recipe) for size in sizes}
    has_only_its_encoder = not (facts.teacher or facts.text_model) and recipe.objective.trains_encoder
    if has_only_its_encoder and SAFETY * guesses[wanted] < room:  # Rehearsing would take a few seconds.
        return wanted

    from .rehearsal import Rehearsal

    rehearsal = Rehearsal(recipe.model_copy(update={"gradient_accumulation_steps": 2}), facts)
    try:
        return rehearsal.largest_batch(sizes, room, machine.processes if wants_fsdp() else 1) or 1
    except Exception:  # A user's own step, or a library's network, may read values that a rehearsal does not have.
        return next((size for size in sizes if guesses[size] < room), 1)


def rough_bytes_per_sample(recipe: Recipe) -> float:
    model = recipe.model
    return (
        BYTES_PER_VALUE
        * recipe.objective.views_per_sample(model)
        * model.cells
        * model.hidden_size
        * model.num_hidden_layers
    )


def power_of_two_below(limit: float) -> int:
    return 2 ** int(math.log2(max(1, limit)))
