"""LeJEPA, adapting and distilling on one GPU, from a folder of JPEGs to the optimiser's step. It downloads nothing.

python -m benchmarks.gpu_runs [--model B/16] [--batch 256] [--peak_tflops 989]

The parent and the teacher have random weights, which take the same time as trained ones.
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any
from unittest import mock

from torch.utils.flop_counter import FlopCounterMode
from transformers import ViTConfig, ViTImageProcessor, ViTModel

from benchmarks.gpu import COMPILING, MODELS, SIDE, add_device_flags, peak_flops
from benchmarks.speed.loader import write_photos
from hf_jepa import Recipe, train
from hf_jepa.backbones.settings import SIZES
from hf_jepa.training.loop import TrainingLoop

# The warm-up also uses up the batches that the workers made during the compilation.
WARM_UP_STEPS, TIMED_STEPS = 50, 50
BATCHES_IN_THE_FOLDER = 8


def methods(model: str, parent: Path) -> dict[str, dict[str, Any]]:
    size, patch_size = MODELS[model]
    adapting = {"model.init_from": parent, "objective.name": "adapt", "model.trainable_layers": SIZES[size].depth // 2}
    return {
        "LeJEPA": {"model.size": size, "model.patch_size": patch_size},
        "Adapting, fixed views": adapting,
        "Adapting, new views": adapting | {"objective.num_images": 0},
        "Distilling": {"objective.teacher": parent},
        "Distilling, new views": {"objective.teacher": parent, "objective.num_images": 0},
    }


def write_parent(model: str, folder: Path) -> Path:
    size, patch_size = MODELS[model]
    shape = SIZES[size]
    config = ViTConfig(hidden_size=shape.width, num_hidden_layers=shape.depth, num_attention_heads=shape.heads)
    config.update({"intermediate_size": 4 * shape.width, "patch_size": patch_size})
    ViTModel(config, add_pooling_layer=False).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)
    return folder


def measure(settings: dict[str, Any], counts_flop: bool) -> dict[str, float]:
    """The means of the timed steps' log, and the `flop` of a step's forward and backward pass."""
    accumulate, counter = TrainingLoop._accumulate_gradients, FlopCounterMode(display=False)

    def counted(trainer: TrainingLoop, batches: Any, clock: Any) -> Any:
        with counter if counts_flop and clock.step == 1 else contextlib.nullcontext():
            return accumulate(trainer, batches, clock)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(TrainingLoop, "_accumulate_gradients", counted),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        length = {"max_steps": WARM_UP_STEPS + TIMED_STEPS, "eval_steps": 0, "save_steps": 0, "disable_tqdm": True}
        train(Recipe.from_layers(settings, length, {"model.image_size": SIDE, "bf16": True, "output_dir": out}))
        log = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        lines = [line for line in log if "loss" in line and line["step"] > WARM_UP_STEPS]
    means = {key: mean(line[key] for line in lines) for key in ("step_seconds", "data_wait_seconds", "peak_memory_gb")}
    return means | ({"flop": counter.get_total_flops()} if counts_flop else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, default="B/16")
    parser.add_argument("--no_compile", action="store_true")
    add_device_flags(parser)
    given = parser.parse_args()
    peak = peak_flops(parser, given)
    print("| Method | Step | Images a second | Model FLOPs utilisation | Data wait | Peak GB |\n|" + "---|" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        photos = write_photos(Path(scratch, "photos"), BATCHES_IN_THE_FOLDER * given.batch)
        shared = {"data.train": photos, "per_device_train_batch_size": given.batch}
        for method, settings in methods(given.model, write_parent(given.model, Path(scratch, "parent"))).items():
            run: dict[str, float] = {}
            for step in ["eager"] if given.no_compile else COMPILING:
                # A process for each, so that none inherits memory or compiled code.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    run |= process.submit(measure, shared | settings | COMPILING[step], step == "eager").result()
                seconds = run["step_seconds"]
                print(
                    f"| {method} | {step} | {given.batch / seconds:,.0f} | {run['flop'] / seconds / peak:.1%} | "
                    f"{run['data_wait_seconds'] / seconds:.1%} | {run['peak_memory_gb']:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
