"""What a run tells its user before and after training."""

import json
from typing import Any

from tqdm import tqdm

from .data.opening import RunData
from .evaluation.monitor import KnnMonitor
from .hub.card import USAGE
from .machine import Machine
from .recipe import Recipe
from .training.trainer import Trainer


def plan_text(recipe: Recipe, data: RunData, machine: Machine, trainer: Trainer, monitor: KnnMonitor | None) -> str:
    model, layout, objective = recipe.model, trainer.layout, trainer.objective
    found = f"{len(data.train):,} images from {recipe.data.train}"
    if data.train.labels:
        found += f", {len(data.train.labels.names):,} classes"
    batch = f"{layout.global_batch}"
    if layout.global_batch != layout.micro_batch:
        batch += f" ({layout.micro_batch} x {layout.accumulation} accumulated x {layout.processes} processes)"
    if objective.compares_samples and layout.accumulation > 1:
        batch += "; this loss compares samples within one pass, so accumulation is not a larger batch"
    parameters = sum(parameter.numel() for parameter in objective.exports()[""].parameters())
    parallel = f"{layout.processes} x " if layout.processes > 1 else ""
    engine = ", FSDP2" if trainer.accelerator.is_fsdp2 else ", DDP" if parallel else ""
    rows = {
        "Data": found,
        "Skipped": "; ".join(f"{count:,} {reason}" for reason, count in data.source.skipped.items()),
        "Encoder": f"{model.hidden_size} wide, {model.num_hidden_layers} deep, "
        f"{parameters:,} parameters; {model.image_size} px in patches of {model.patch_size}",
        "Method": objective.describe(),
        "Length": f"{recipe.max_steps:,} steps, {recipe.max_steps * layout.global_batch / len(data.train):,.1f} epochs",
        "Batch": batch,
        "Machine": f"{parallel}{machine.name}{engine}, {recipe.mixed_precision.replace('no', 'fp32')}, "
        f"threads: {recipe.num_threads}, loader workers: {recipe.dataloader_num_workers}",
        "Score": monitor.describe()
        if monitor
        else "none, because the data has no labels; the loss alone does not show learning",
        "Saving": f"at multiples of {recipe.save_steps:,} steps" if recipe.save_steps else "",
        "Output": recipe.output_dir + (f", then {recipe.hub_model_id} on the Hub" if recipe.push_to_hub else ""),
    }
    return "\n".join(["Plan", *(f"  {name:8} {text}" for name, text in rows.items() if text)])


def dry_run_text(step_seconds: float, total_seconds: float, memory: int) -> str:
    return (
        f"Dry run: a step takes {step_seconds:.3g} s and peak memory is {memory / 1e9:.1f} GB. "
        f"Expected duration: {tqdm.format_interval(total_seconds)}. Nothing was written or uploaded."
    )


def closing_text(results: dict[str, Any], folder: str) -> str:
    lines = []
    if "knn" in results:
        untrained, pixels = (results["baselines"][name]["knn"] for name in ("untrained", "pixels"))
        lines.append(f"kNN accuracy {results['knn']:.1%} (untrained encoder {untrained:.1%}, raw pixels {pixels:.1%}).")
    if results["skipped_steps"]:
        lines.append(f"Steps skipped for a loss or gradient that was not finite: {results['skipped_steps']:,}.")
    usage = USAGE.format(model=json.dumps(folder, ensure_ascii=False))
    return "\n".join([*lines, f"Saved the model in {folder}. To use it:", "", usage, ""])
