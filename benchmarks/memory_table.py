"""Print the table of memory per GPU in `docs/benchmarks.md`. It is computed, and needs no GPU.

State is counted from the parameters. Activations are the tensors that autograd keeps in a bf16 pass of one
image on the CPU. Usage: python -m benchmarks.memory_table
"""

import torch

from hf_jepa import Objective, Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.loading import Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.survey import Survey
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.run import plan
from hf_jepa.training.objective import Clock

MODELS = {"B/16": ("base", 16), "L/16": ("large", 16), "H/14": ("huge", 14), "g/16": ("giant", 16)}
BATCH, GPUS = 128, 8


def kept_bytes(objective: Objective, images: int) -> int:
    """Bytes of the distinct storages saved for the backward pass."""
    kept: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    samples = [Sample(torch.zeros(3, 224, 224, dtype=torch.uint8))] * images
    batch = objective.batch_builder()(samples, Draws(0, 0, images))
    with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = objective(batch, Clock(1, 1))
    del loss
    return sum(kept.values())


def row(name: str, size: str, patch_size: int) -> str:
    recipe = Recipe.from_layers(
        {"objective.name": "ijepa", "objective.masks": "blocks"},
        {"model.size": size, "model.image_size": 224, "model.patch_size": patch_size},
    )
    facts = RunFacts(Machine("cpu", "CPU", 1, 10**11), Survey(10**6, 224, [0.5] * 3, [0.5] * 3))
    objective = plan.resolve(recipe, facts).build(facts).objective
    # Trained: weights, gradients and two moments. Frozen: the EMA weights. All fp32.
    state = sum(parameter.numel() * (16 if parameter.requires_grad else 4) for parameter in objective.parameters())
    one, two = kept_bytes(objective, 1), kept_bytes(objective, 2)
    activations = one + (BATCH - 1) * (two - one)
    encoder = sum(parameter.numel() for parameter in objective.exports()[""].parameters())
    figures = (state, state / GPUS, activations, state + activations, state / GPUS + activations)
    return f"| ViT-{name} | {encoder / 1e6:,.0f}M | " + " | ".join(f"{figure / 1e9:.1f}" for figure in figures) + " |"


if __name__ == "__main__":
    for name, (size, patch_size) in MODELS.items():
        print(row(name, size, patch_size), flush=True)
