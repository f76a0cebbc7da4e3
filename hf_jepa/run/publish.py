"""Writing a run's export: the model, its processor, its model card and `results.json`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.atomic import move_files, remove_partial_folders, staging_folder
from ..data.settings import Media
from ..evaluation.report.tables import score_table, segmentation_table
from ..evaluation.text.table import text_table
from ..hub.card import ModelCard
from ..hub.files import CARD_FILE, MODEL_PLACEHOLDER, RESULTS_FILE
from ..hub.privacy import without_local_names
from ..hub.usage import ClipReadout, Readout
from ..objectives.method import Method
from ..pretrained.export import Export, export_tokenizer
from ..pretrained.kinds import trained_backbone
from ..recipe.schema import Recipe
from ..training.loop import TrainingLoop
from .folder import previous_path
from .inputs import RunInputs

NOT_ADAPTED = (
    "No training was kept: these are its parent's weights. Only the centre of its output, its resolution and the bands "
    "that it takes may differ."
)


@dataclass(frozen=True)
class Publisher:
    """Writes the exports of one run: its best step, and its end."""

    recipe: Recipe
    inputs: RunInputs
    method: Method
    trainer: TrainingLoop

    def write(self, folder: Path, export: Export, results: dict[str, Any]) -> None:
        """Write the model, its card and its results to `folder`. Each file appears whole, and `results.json` last."""
        remove_partial_folders(folder, "export")  # The run holds the lock on its folder.
        with staging_folder(folder / "export") as staging:
            export.write(staging, self.trainer.progress.run_id, self.recipe.objective.name, results["steps"] > 0)
            if self.method.tokenizer_files:
                export_tokenizer(staging, self.method.tokenizer_files, export.data.is_video)
            (staging / CARD_FILE).write_text(self._card(export, results).render(), encoding="utf-8")
            (staging / RESULTS_FILE).write_text(json.dumps(results, indent=2) + "\n")

            card, is_final = folder / CARD_FILE, folder == Path(self.recipe.output_dir)
            if is_final and card.exists() and card.read_bytes() != (staging / CARD_FILE).read_bytes():
                card.rename(previous_path(card))  # The user may have edited it.
            move_files(staging, folder, last=RESULTS_FILE)

    def _card(self, export: Export, results: dict[str, Any]) -> ModelCard:
        recipe, objective, data, facts = self.recipe, self.recipe.objective, self.inputs.data, self.inputs.facts
        model, kind, public = export.models[""], export.kind, without_local_names(results)
        is_the_parent = results.get("is_the_parent") or (objective.fits_to_parent and not results["steps"])
        takes: Media = "image" if export.readout.clips and export.readout.clips.is_by_frame else recipe.data.media
        intro = kind.card_intro(takes, objective.is_classifier, objective.is_self_supervised)
        if objective.fits_to_parent:  # Others pretrained it.
            intro = intro._replace(trained="saved" if is_the_parent else "adapted without labels")
        parent_role = "Training went on from" if objective.trains_encoder else "Its frozen part comes from"
        stock_class = kind.classifier_class if objective.is_classifier else kind.model_class
        return ModelCard(
            method="Pretrained" if is_the_parent else objective.title,
            media=recipe.data.media,
            card_intro=intro,
            stock_class=None if kind.files else stock_class,
            summary=NOT_ADAPTED if is_the_parent else objective.summary,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            usage=export.usage(MODEL_PLACEHOLDER, objective.is_classifier),
            data=[source.public_name for source in data.sources],
            dataset_ids=[source.hub_id for source in data.sources if source.hub_id],
            images=self.trainer.data.size if results["steps"] else data.size,
            results=public,
            score_table=score_table(public) if "protocols" in results else "",
            scored_on_id=data.sources[0].hub_id if len(data.sources) == 1 and not recipe.data.eval else None,
            settings=recipe.public_settings(),
            licence=recipe.hub_license,
            lineage=self.inputs.lineage,
            teacher=facts.teacher.lineage if facts.teacher else None,
            text_model=facts.text_model.lineage if facts.text_model else None,
            parent_role="Its weights come from" if is_the_parent else parent_role,
            text_model_id=getattr(model.config, "text_model_id", None),
            alignment_table=text_table(results) if "text_protocols" in results else "",
            segmentation_table=segmentation_table(public) if "segment" in results else "",
        )


def readout_of(recipe: Recipe, model: Any, pooling: str) -> Readout:
    """How the features of a run's `model` are read."""
    backbone, settings, clips = trained_backbone(model), recipe.model, None
    if recipe.records_clips:
        clips = ClipReadout(
            settings.num_frames, settings.time_pooling, settings.frame_by_frame and model is model.base_model
        )
    return Readout(settings.image_size, pooling, backbone.leading_tokens, backbone.patch_axes, clips)
