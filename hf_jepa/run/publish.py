"""Writing a run's export: the model, its processor, its model card and `results.json`."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from ..backbones.export import export_models, export_processor, export_tokenizer
from ..backbones.kinds import exported_kind
from ..common.atomic import move_files, staging_folder
from ..data.opening import RunData
from ..evaluation.report.tables import score_table
from ..evaluation.text.table import text_table
from ..hub.card import ModelCard
from ..hub.files import CARD_FILE, MODEL_PLACEHOLDER, RESULTS_FILE
from ..hub.lineage import Lineage
from ..recipe.schema import Recipe

PREVIOUS_CARD_FILE = "README.previous.md"


def write_export(
    folder: Path,
    models: dict[str, nn.Module],
    recipe: Recipe,
    data: RunData,
    results: dict[str, Any],
    run_id: str,
    lineage: Lineage | None,
) -> None:
    """Write the model, its card and its results to `folder`. Each file appears atomically, and `results.json` last."""
    with staging_folder(folder / ".export") as staging:
        kind, is_classifier = exported_kind(models[""]), recipe.objective.is_classifier
        export_models(models, staging, run_id, recipe.objective.name, is_trained=results["steps"] > 0)
        export_processor(staging, recipe.model.image_size, recipe.data)
        if tokenizer_files := recipe.objective.tokenizer_files():
            export_tokenizer(staging, tokenizer_files, recipe.data.is_video)
        card = ModelCard(
            method=recipe.objective.title,
            media=recipe.data.media,
            card_intro=kind.card_intro(recipe.data.media, is_classifier, recipe.objective.is_self_supervised),
            stock_class=None if kind.files else kind.classifier_class if is_classifier else kind.model_class,
            summary=recipe.objective.summary,
            parameters=sum(parameter.numel() for parameter in models[""].parameters()),
            usage=kind.usage(MODEL_PLACEHOLDER, recipe.data, recipe.model.image_size, is_classifier),
            data=[source.public_name for source in data.sources],
            dataset_ids=[source.hub_id for source in data.sources if source.hub_id],
            images=data.size,
            results=results,
            score_table=score_table(results) if "protocols" in results else "",
            scored_on_id=data.sources[0].hub_id if len(data.sources) == 1 and not recipe.data.eval else None,
            settings=recipe.public_settings(),
            licence=recipe.hub_license,
            lineage=lineage,
            parent_is_frozen=not recipe.objective.trains_encoder,
            text_model_id=getattr(models[""].config, "text_model_id", None),
            alignment_table=text_table(results) if "text_protocols" in results else "",
        )
        (staging / CARD_FILE).write_text(card.render(), encoding="utf-8")
        (staging / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n")
        is_final = folder == Path(recipe.output_dir)
        if (
            is_final
            and (folder / CARD_FILE).exists()
            and (folder / CARD_FILE).read_bytes() != (staging / CARD_FILE).read_bytes()
        ):
            (folder / CARD_FILE).replace(folder / PREVIOUS_CARD_FILE)  # The user may have edited it.
        move_files(staging, folder, last=RESULTS_FILE)
