"""Steps of the real trainer, with its loader and its log: python -m benchmarks.speed.ours NAME"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch import nn

from benchmarks.speed import workload
from hf_jepa import Clock, Objective, Recipe, train
from hf_jepa.objectives.jepa.prediction import MaskedPrediction
from hf_jepa.recipe.yaml_file import read_recipe_file
from hf_jepa.training.loop import TrainingLoop

RECIPES = Path(__file__).parents[2] / "recipes"
SHARED = {
    "max_steps": workload.WARM_UP_STEPS + workload.TIMED_STEPS,
    "per_device_train_batch_size": workload.BATCH,
    "model.size": "small",
    "model.image_size": workload.IMAGE_SIZE,
    "objective.predictor_hidden_size": workload.WIDTH,
    "objective.predictor_num_hidden_layers": workload.PREDICTOR_DEPTH,
    "objective.predictor_num_attention_heads": workload.HEADS,
}
DEFAULT = SHARED | {"objective.name": "ijepa", "objective.two_views": False}
SAME_MATHS = DEFAULT | {"objective.masks": "reference", "bf16": False}
VIDEO = {"objective.name": "vjepa", "model.image_size": 128, "model.num_frames": 16, "per_device_train_batch_size": 4}
IMAGES = (64, workload.IMAGE_SIZE, workload.IMAGE_SIZE, 3)
# The settings, and the shape of the random data, if the recipe has none
VARIANTS: dict[str, tuple[dict[str, Any], tuple[int, ...] | None]] = {
    "default": (DEFAULT, IMAGES),
    "default_in_fp32": (DEFAULT | {"bf16": False}, IMAGES),
    "same_maths": (SAME_MATHS, IMAGES),
    "same_maths_without_onednn": (SAME_MATHS, IMAGES),
    "video": (SHARED | VIDEO, (8, 16, 128, 128, 3)),
    "image_sample": (read_recipe_file(RECIPES / "ijepa/sample.yaml") | {"max_steps": 150}, None),
    "video_sample": (read_recipe_file(RECIPES / "vjepa/sample.yaml") | {"max_steps": 150}, None),
}
ONLY_STEPS = {"data.knn_bank_size": 16, "data.knn_query_size": 16, "logging_steps": 1, "eval_steps": 0, "save_steps": 0}


def watch_passes() -> list[dict[str, float]]:
    """A list that grows by the work of each training pass."""
    passes, flop = [], workload.LinearFlop()

    def start(module: nn.Module, inputs: Any) -> None:
        if isinstance(module, Objective):
            flop.take()

    def end(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, MaskedPrediction):
            shapes = [(task.context.shape[-1], *task.targets.shape[1:]) for task in module.tasks(inputs[0])]
            tokens = {
                "context_tokens": sum(kept for kept, _, _ in shapes),
                "predictor_tokens": sum(blocks * (kept + cells) for kept, blocks, cells in shapes),
            }
            passes.append({"flop": flop.take(), "samples": len(inputs[0]["images"]), **tokens})

    nn.modules.module.register_module_forward_pre_hook(start)
    nn.modules.module.register_module_forward_hook(end)
    return passes


def main(name: str) -> None:
    if name.endswith("without_onednn"):
        os.environ["HF_JEPA_ONEDNN"] = "0"
    settings, shape = VARIANTS[name]
    data = shape and list(np.random.default_rng(0).integers(256, size=shape, dtype="u1"))
    passes = watch_passes()
    take_step = TrainingLoop._take_step

    def in_turn(trainer: TrainingLoop, batches: Any, clock: Clock, rates: Any) -> Any:
        workload.wait_for_turn()
        result = take_step(trainer, batches, clock, rates)
        if clock.step == clock.max_steps:
            workload.wait_for_turn()  # or the export would disturb the others' last steps
        return result

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TrainingLoop, "_take_step", in_turn):
        train(Recipe.from_layers(settings, ONLY_STEPS, {"output_dir": folder}), dataset=data)
        log = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        lines = [line for line in log if "loss" in line]
    steps = [work | {"seconds": line["step_seconds"]} for work, line in zip(passes, lines, strict=True)]
    workload.report(steps, 1e9 * lines[-1]["peak_memory_gb"])


if __name__ == "__main__":
    main(sys.argv[1])
