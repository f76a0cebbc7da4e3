"""Writing a run's export: the model, its processor, its model card and `results.json`."""

import json
from pathlib import Path
from typing import Any

from ..common.atomic import move_files, remove_partial_folders, staging_folder
from ..data.opening import RunData
from ..evaluation.report.tables import score_table, segmentation_table
from ..evaluation.text.table import text_table
from ..hub.card import ModelCard
from ..hub.files import CARD_FILE, MODEL_PLACEHOLDER, RESULTS_FILE
from ..hub.lineage import Lineage
from ..hub.privacy import without_local_names
from ..pretrained.export import Export, export_models, export_processor, export_tokenizer
from ..recipe.schema import Recipe
from .folder import previous_path

NOT_ADAPTED = (
    "No training was kept: these are its parent's weights. Only the centre of its output, its resolution and the bands "
    "that it takes may differ."
)


def write_export(
    folder: Path,
    export: Export,
    recipe: Recipe,
    data: RunData,
    results: dict[str, Any],
    run_id: str,
    lineage: Lineage | None,
) -> None:
    """Write the model, its card and its results to `folder`. Each file appears atomically, and `results.json` last."""
    remove_partial_folders(folder, "export")  # The run holds the lock on its folder.
    with staging_folder(folder / "export") as staging:
        models, kind, is_classifier = export.models, export.kind, recipe.objective.is_classifier
        export_models(models, staging, run_id, recipe.objective.name, results["steps"] > 0, export.readout, export.data)
        export_processor(staging, export.readout.image_size, export.data)
        if tokenizer_files := recipe.objective.tokenizer_files():
            export_tokenizer(staging, tokenizer_files, recipe.data.is_video)
        is_the_parent = results.get("is_the_parent") or (recipe.objective.fits_to_parent and not results["steps"])
        public = without_local_names(results)
        intro = kind.card_intro(recipe.data.media, is_classifier, recipe.objective.is_self_supervised)
        if recipe.objective.fits_to_parent:  # Others pretrained it.
            intro = intro._replace(trained="saved" if is_the_parent else "adapted without labels")
        card = ModelCard(
            method="Pretrained" if is_the_parent else recipe.objective.title,
            media=recipe.data.media,
            card_intro=intro,
            stock_class=None if kind.files else kind.classifier_class if is_classifier else kind.model_class,
            summary=NOT_ADAPTED if is_the_parent else recipe.objective.summary,
            parameters=sum(parameter.numel() for parameter in models[""].parameters()),
            usage=export.usage(MODEL_PLACEHOLDER, is_classifier),
            data=[source.public_name for source in data.sources],
            dataset_ids=[source.hub_id for source in data.sources if source.hub_id],
            images=recipe.objective.samples_used(data.size) if results["steps"] else data.size,
            results=public,
            score_table=score_table(public) if "protocols" in results else "",
            scored_on_id=data.sources[0].hub_id if len(data.sources) == 1 and not recipe.data.eval else None,
            settings=recipe.public_settings(),
            licence=recipe.hub_license,
            lineage=lineage,
            teacher=recipe.objective.teacher_lineage,
            text_model=recipe.objective.text_lineage,
            parent_role="Its weights come from" if is_the_parent else recipe.objective.parent_role,
            text_model_id=getattr(models[""].config, "text_model_id", None),
            alignment_table=text_table(results) if "text_protocols" in results else "",
            segmentation_table=segmentation_table(public) if "segment" in results else "",
        )
        (staging / CARD_FILE).write_text(card.render(), encoding="utf-8")
        (staging / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n")
        is_final = folder == Path(recipe.output_dir)
        if (
            is_final
            and (folder / CARD_FILE).exists()
            and (folder / CARD_FILE).read_bytes() != (staging / CARD_FILE).read_bytes()
        ):
            (folder / CARD_FILE).rename(previous_path(folder / CARD_FILE))  # The user may have edited it.
        move_files(staging, folder, last=RESULTS_FILE)
