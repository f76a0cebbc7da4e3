"""The run that pretrains an encoder first, for a method that cannot do without one."""

from pathlib import Path
from typing import Any

from ..recipe.schema import Recipe

PARENT_FOLDER = "encoder"
PARENT_SHARE = 1 / 3  # of `max_minutes`
SHARED_WITH_PARENT = (  # how these keys begin
    *("data.", "model.", "seed", "hub_license", "save_", "report_to", "disable_tqdm"),
    *("per_device_", "gradient_", "bf16", "fp16", "torch_compile", "num_threads", "dataloader_"),
)


def parent_recipe(recipe: Recipe, asked: dict[str, Any], folder: Path) -> Recipe:
    """`asked` are the settings that the user gave."""
    shared = {key: value for key, value in asked.items() if key.startswith(SHARED_WITH_PARENT)}
    shared |= {"max_minutes": recipe.max_minutes * PARENT_SHARE} if recipe.max_minutes else {}
    own = recipe.objective.first_run() | {"output_dir": folder}
    own |= {"resume_from_checkpoint": "auto"} if recipe.resume_from_checkpoint else {}
    own |= {"mirror_url": f"{recipe.mirror_url.rstrip('/')}/{PARENT_FOLDER}"} if recipe.mirror_url else {}
    return Recipe.from_layers(shared | own)
