"""Steps of the real trainer, with its loader and its log: python -m benchmarks.speed.ours NAME"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from hf_jepa import Recipe, train

from . import workload

REFERENCE = {"objective.masks": "reference", "objective.standardize_targets": False}
VARIANTS = {"default": {}, "same_maths": REFERENCE, "same_maths_stock_blas": REFERENCE}


def main(name: str) -> None:
    if name.endswith("stock_blas"):
        os.environ["HF_JEPA_ONEDNN"] = "0"
    images = np.random.default_rng(0).integers(256, size=(64, workload.IMAGE_SIZE, workload.IMAGE_SIZE, 3), dtype="u1")
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "max_steps": workload.WARM_UP_STEPS + workload.TIMED_STEPS,
            "per_device_train_batch_size": workload.BATCH,
            "model.size": "small",
            "model.image_size": workload.IMAGE_SIZE,
            "objective.predictor_hidden_size": workload.WIDTH,
            "objective.predictor_num_hidden_layers": workload.PREDICTOR_DEPTH,
            "objective.predictor_num_attention_heads": workload.HEADS,
            "data.knn_bank_size": 2,
            "logging_steps": 1,
            "eval_steps": 0,
            "save_steps": 0,
        }
        recipe = Recipe.from_layers(settings, VARIANTS[name])
        train(recipe, dataset=images)
        log = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        lines = [line for line in log if "loss" in line]
    blocks = recipe.flat()["objective.num_targets"]
    workload.report(
        [line["step_seconds"] for line in lines],
        [line["context_tokens"] for line in lines],
        [blocks * (line["context_tokens"] + line["target_tokens"]) for line in lines],
        1e9 * lines[-1]["peak_memory_gb"],
    )


if __name__ == "__main__":
    main(sys.argv[1])
