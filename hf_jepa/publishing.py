"""The files with which a finished run's folder becomes a model."""

import json
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from .data.opening import RunData
from .hub.card import ModelCard
from .hub.export import export_model, export_processor
from .hub.files import CARD_FILE, RESULTS_FILE
from .recipe import Recipe
from .training.checkpoints.files import partial_folder


def write_export(
    models: dict[str, nn.Module], recipe: Recipe, data: RunData, results: dict[str, Any], run_id: str
) -> None:
    """Each file appears whole, and `results.json` last."""
    folder = Path(recipe.output_dir)
    staging = partial_folder(folder / ".export")
    try:
        for subfolder, model in models.items():
            export_model(model, staging / subfolder, run_id)
        export_processor(staging, recipe.model.image_size, recipe.data.image_mean, recipe.data.image_std)
        card = ModelCard(
            method=recipe.objective.title,
            summary=recipe.objective.summary,
            parameters=sum(parameter.numel() for parameter in models[""].parameters()),
            data=data.source.public_name,
            dataset_id=data.source.hub_id,
            images=len(data.train),
            results=results,
            settings=recipe.public_settings(),
            licence=recipe.hub_license,
        )
        (staging / CARD_FILE).write_text(card.render(), encoding="utf-8")
        (staging / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n")
        for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == RESULTS_FILE):
            destination = folder / path.relative_to(staging)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
