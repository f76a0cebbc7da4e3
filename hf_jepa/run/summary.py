"""What a run tells its user before and after training."""

import json
import shlex
from typing import Any

from tqdm import tqdm

from ..common.machine import Machine
from ..data.opening import RunData
from ..data.settings import FROM_PYTHON, DataSettings
from ..data.sources.source import looks_held_out
from ..data.video.reading import ClipReader
from ..evaluation.report.page import REPORT_FILE
from ..evaluation.report.tables import score_table, segmentation_table
from ..evaluation.text.table import text_table
from ..pretrained.export import Export
from ..pretrained.kinds import trained_backbone
from ..recipe.schema import Recipe
from ..training.loader_state import UNREADABLE_FILE
from ..training.loop import TrainingLoop

MIN_COMPARED = 8
NAMED_CLASSES = 3
FAR_LARGER = 4  # than the model's resolution
DOWNLOAD = "facebook/dinov2-small"
SOURCE_KEYS = ("split", "eval_split", "config", "revision", "image_column", "label_column", "root", "holdout")
OPTIMIZERS = {"adamw": "AdamW", "adam": "Adam", "lamb": "LAMB", "muon": "Muon"}


def plan_text(recipe: Recipe, data: RunData, machine: Machine, trainer: TrainingLoop, scoring: str, start: str) -> str:
    model, layout, objective = recipe.model, trainer.layout, trainer.objective
    batch = f"{layout.global_batch}"
    if layout.global_batch != layout.micro_batch:
        batch += f" ({layout.micro_batch} x {layout.accumulation} accumulated x {layout.processes} processes)"
    if objective.compares_samples and layout.accumulation > 1:
        batch += "; this loss compares samples within one pass, so accumulation is not a larger batch"
    elif layout.accumulation > 1 and trainer.batch_norms:
        batch += "; batch norm sees one pass at a time, so accumulation is not a larger batch"
    compared = layout.micro_batch * layout.processes
    if recipe.objective.needs_captions:
        batch += f"; {compared - 1:,} negatives for each pair"
    if objective.compares_samples and compared < MIN_COMPARED:
        batch += f"; warning: this loss compares samples, and {compared} may be too few to prevent a collapse"
    noun = recipe.data.noun
    other_splits = [f"{name} ({size:,})" if size else name for name, size in data.other_splits.items()]
    skipped = {**data.skipped, f"unreadable {noun}, so far": len(trainer.data.unreadable.reasons)}
    size = trainer.data.size
    epochs = f", {recipe.max_steps * layout.global_batch / size:,.1f} epochs" if size else ""
    parallel = f"{layout.processes} x " if layout.processes > 1 else ""
    engine = ", FSDP2" if trainer.accelerator.is_fsdp2 else ", DDP" if parallel else ""
    lack = "no labels are in use" if data.notes or recipe.data.ignores_labels else "the data has no labels"
    keeps_parent = recipe.objective.fits_to_parent and not recipe.max_steps
    rows = {
        "Data": _found(recipe, data),
        "Held out": "; ".join(
            filter(None, [f"{len(data.eval or ()):,} {noun}" if recipe.data.holdout else "", *other_splits])
        ),
        "Skipped": "; ".join(f"{what}: {count:,}" for what, count in skipped.items() if count),
        "Note": f"\n{'':11}".join(data.notes),
        "Warning": f"the {noun} in {suspect} are trained on, as it is not a split"
        if (suspect := looks_held_out(data.train))
        else "",
        "Pixels": _pixels(recipe.data),
        "Cache": trainer.data.reader.describe_cache(),
        "Clips": _clips(recipe),
        "Start": start,
        **trained_backbone(objective.exports()[""]).describe(model),
        "Method": "None; the parent is not trained" if keeps_parent else objective.describe(),
        "Whitened": " and ".join(
            (["patches"] if model.whiten_patches else []) + (["features"] if model.whiten_features else [])
        ),
        "Length": f"{recipe.max_steps:,} steps{epochs}, with {OPTIMIZERS[recipe.optim]}",
        "Batch": batch,
        "Machine": f"{parallel}{machine.name}{engine}, {recipe.mixed_precision.replace('no', 'fp32')}, "
        f"threads: {recipe.num_threads}, loader workers: {recipe.dataloader_num_workers}",
        "Score": scoring or f"none, because {lack}; the loss alone does not show learning",
        "Saving": f"at multiples of {recipe.save_steps:,} steps" if recipe.save_steps else "",
        "Output": recipe.output_dir + (f", then {recipe.hub_model_id} on the Hub" if recipe.push_to_hub else ""),
    }
    return "\n".join(["Plan", *(f"  {name:8} {text}" for name, text in rows.items() if text)])


def _clips(recipe: Recipe) -> str:
    if not recipe.data.is_video:
        return ""
    sampler = ClipReader(recipe.data, num_frames=recipe.model.num_frames).sampler
    if not recipe.model.frame_by_frame:
        return sampler.describe()
    short = "" if sampler.spread else ", or faster in a short video"
    return f"{sampler.describe()}{short}; an image model reads each"


def _found(recipe: Recipe, data: RunData) -> str:
    places = [source.location for source in data.sources]
    if weights := recipe.data.weights:
        places = [f"{place} ({weight / sum(weights):.0%})" for place, weight in zip(places, weights, strict=True)]
    amount = f"{data.size:,} {recipe.data.noun}" if data.size else "a stream"
    names = data.train.labels.names if data.train.labels and data.size and recipe.data.has_classes else ()
    # Named, because folders that are not classes would make the scores meaningless.
    shown = ", ".join(
        [*(name[:30] for name in names[:NAMED_CLASSES]), *(["..."] if len(names) > NAMED_CLASSES else [])]
    )
    classes = f", {len(names):,} classes ({shown})" if len(names) > 1 else ""
    return f"{amount} from {', '.join(places)}{classes}"


def resolution_warning(recipe: Recipe, short_side: int) -> str:
    """A warning if pretraining shrinks the images so far that small details vanish, or else ""."""
    size, data = recipe.model.image_size, recipe.data
    if not (recipe.objective.is_self_supervised and recipe.max_steps) or data.is_video or data.native_crop:
        return ""
    return (
        f"Warning: the images have a short side of about {short_side:,} px, and are trained on at {size} px, where "
        f"details under {short_side // size} px vanish. If small defects matter, raise --model.image_size or pass "
        "--data.native_crop."
        if short_side >= FAR_LARGER * size
        else ""
    )


def _pixels(data: DataSettings) -> str:
    """Describe how pixels are read, for the printed plan. The text is empty for ordinary 8-bit RGB."""
    notes = (
        []
        if data.is_plain_rgb
        else [f"{data.num_channels} channels, as {'floats' if data.high_precision else 'bytes'}"]
    )
    if data.bands:
        notes.append(f"bands {', '.join(map(str, data.bands))}")
    if data.intensity_window:
        notes.append("windowed from {:g} to {:g}".format(*data.intensity_window))
    return "; ".join(notes + (["cropped at native resolution"] if data.native_crop else []))


def dry_run_text(step_seconds: float, total_seconds: float, memory: int) -> str:
    return (
        f"Dry run: a step takes {step_seconds:.3g} s and peak memory is {memory / 1e9:.1f} GB. "
        f"Expected duration: {tqdm.format_interval(total_seconds)}. Nothing was written or uploaded."
    )


def closing_text(results: dict[str, Any], recipe: Recipe, export: Export) -> str:
    lines = [results["verdict"]]
    if "text_protocols" in results:
        lines.append(f"{text_table(results)}\n")
    if "protocols" in results:
        lines.append(score_table(results))
    if "segment" in results:
        lines.append(segmentation_table(results))
    if results["skipped_steps"]:
        lines.append(f"Steps skipped for a loss or gradient that was not finite: {results['skipped_steps']:,}.")
    if results["unreadable_images"]:
        count = results["unreadable_images"]
        lines.append(f"Unreadable {recipe.data.noun} skipped: {count:,}. They are named in {UNREADABLE_FILE}.")
    folder = recipe.output_dir
    literal = json.dumps(folder, ensure_ascii=False)
    usage = export.usage(literal, recipe.objective.is_classifier)
    lines += [f"Saved the model in {folder}, with curves and pictures in {REPORT_FILE}. To use it:", "", usage, ""]
    if recipe.objective.is_self_supervised and "recommendation" not in results:
        lines += [*_how_to_compare(recipe, "protocols" in results or "segment" in results), ""]
    return "\n".join(lines)


def _how_to_compare(recipe: Recipe, has_labels: bool) -> list[str]:
    """The command that compares the model with a download, or with its parent."""
    data, parent = recipe.data, recipe.model.init_from
    is_reusable = has_labels and FROM_PYTHON not in (*data.train, data.eval)
    labelled = f"LABELLED_{data.noun.upper()}"
    command = ["hf-jepa", "eval", recipe.output_dir, "--train", data.train[0] if is_reusable else labelled]
    if is_reusable:
        if data.eval:
            command += ["--test", data.eval]
        command += [word for key in data.changed(SOURCE_KEYS) for word in (f"--data.{key}", str(getattr(data, key)))]
    teacher = recipe.objective.inputs(recipe.model).teacher
    command += ["--baselines", *(recipe.baselines or [teacher or parent or DOWNLOAD])]
    other = "its teacher" if teacher else "its parent" if parent else "a free download"
    return [f"To compare it with {other}:", "", shlex.join(command)]
