"""I-JEPA's step on one GPU in bf16, beside a plain eager step with explicit attention. It downloads nothing.

python -m benchmarks.gpu [--models B/16 H/14] [--batch 256] [--peak_tflops 989]
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import send_to_device
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from hf_jepa import Objective, Recipe, Trainer
from hf_jepa.common.errors import JepaError, first_line
from hf_jepa.common.machine import Machine, peak_memory
from hf_jepa.data.loading import Batch, Sample
from hf_jepa.data.rng import Draws
from hf_jepa.data.survey import Survey
from hf_jepa.objectives.facts import RunFacts
from hf_jepa.run import plan
from hf_jepa.training.objective import Clock

MODELS = {"B/16": ("base", 16), "H/14": ("huge", 14), "micro/32": ("micro", 32)}
SIDE = 224
STEPS_A_LINE, WARM_UP_LINES, TIMED_LINES = 10, 1, 3
COMPILING: dict[str, dict[str, Any]] = {"eager": {}, "compiled": {"torch_compile_mode": "reduce-overhead"}}
# Published, for dense bf16. The first name that matches counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class UnsavingTrainer(Trainer):
    def _save(self, *_: Any) -> None:
        """ViT-H's checkpoint would take longer than its steps."""


def build(model: str, batch: int, more: dict[str, Any], device: torch.device) -> tuple[Recipe, Objective]:
    size, patch_size = MODELS[model]
    shape = {"model.size": size, "model.patch_size": patch_size, "model.image_size": SIDE, "bf16": True}
    length = {"max_steps": STEPS_A_LINE * (WARM_UP_LINES + TIMED_LINES), "logging_steps": STEPS_A_LINE}
    recipe = Recipe.from_layers(
        {"objective.name": "ijepa", "objective.two_views": False},
        shape,
        length,
        {"per_device_train_batch_size": batch, "save_steps": 0},
        more,
    )
    facts = RunFacts(Machine.detect(PartialState().device, 1), Survey(10**6, SIDE, [0.5] * 3, [0.25] * 3))
    recipe = plan.resolve(recipe, facts)
    with device:
        return recipe, recipe.build(facts).objective


def batch_of(objective: Objective, size: int, device: torch.device) -> Batch:
    samples = [Sample(image) for image in torch.randint(256, (size, 3, SIDE, SIDE), dtype=torch.uint8)]
    return send_to_device(objective.batch_builder()(samples, Draws(0, 0, size)), device)


def flop_per_image(model: str) -> float:
    """Of the matrix products that a step needs, attention's included, with nothing computed twice."""
    _, objective = build(model, 1, {}, meta := torch.device("meta"))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        objective(batch_of(objective, 1, meta), Clock(1, 1)).value.backward()
    return counter.get_total_flops()


def plain_step_seconds(model: str, batch_size: int) -> list[float]:
    """The same networks and task, on a batch that is already on the device."""
    device = PartialState().device
    _, objective = build(model, batch_size, {}, device)
    batch, times = batch_of(objective, batch_size, device), []
    optimizer = torch.optim.AdamW([weight for weight in objective.parameters() if weight.requires_grad], lr=1e-4)
    [(student, teacher)] = objective.ema_pairs()
    for _ in range(STEPS_A_LINE):
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            loss = objective(batch, Clock(1, 1)).value
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for new, old in zip(student.parameters(), teacher.parameters(), strict=True):
            old.mul_(0.996).add_(new.detach(), alpha=0.004)
        loss.item()
        times.append(time.perf_counter() - started)
    return times[3:]


def trainer_step_seconds(model: str, batch_size: int, more: dict[str, Any]) -> list[float]:
    """With the loader, which crops images that are in memory."""
    images = np.random.default_rng(0).integers(256, size=(batch_size, SIDE, SIDE, 3), dtype="u1")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        recipe, objective = build(model, batch_size, more | {"output_dir": folder}, PartialState().device)
        UnsavingTrainer(objective, images, recipe).train()
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step_seconds"] for line in lines[WARM_UP_LINES:]]


def measure(model: str, batch_size: int, step: str) -> tuple[float, int]:
    """Images a second, and peak memory."""
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # or explicit attention would be in fp32
    if step == "plain":
        seconds = plain_step_seconds(model, batch_size)
    else:
        seconds = trainer_step_seconds(model, batch_size, COMPILING[step])
    return batch_size / median(seconds), peak_memory(PartialState().device)


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--peak_tflops", type=float, help="The device's, in dense bf16. Known for some cards.")


def peak_flops(parser: argparse.ArgumentParser, given: argparse.Namespace) -> float:
    """Print the device, and return its peak speed."""
    name = Machine.detect(PartialState().device, 1).name
    peak = given.peak_tflops or next((tflops for card, tflops in PEAK_TFLOPS.items() if card in name), None)
    if peak is None:
        parser.error(f"The peak speed of this device ({name}) is not known. Pass --peak_tflops.")
    print(f"{name}, batch {given.batch}, against a peak of {peak:g} TFLOP/s\n")
    return 1e12 * peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["B/16", "H/14"])
    parser.add_argument("--steps", nargs="+", choices=["plain", *COMPILING], default=["plain", *COMPILING])
    add_device_flags(parser)
    given = parser.parse_args()
    peak = peak_flops(parser, given)
    print("| Model | Step | Images a second | Model FLOPs utilisation | Peak GB |\n|---|---|---|---|---|")
    for model in given.models:
        flop = flop_per_image(model)
        for step in given.steps:
            # A process for each, so that none inherits memory or compiled code.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                try:
                    speed, memory = process.submit(measure, model, given.batch, step).result()
                    cells = f"{speed:,.0f} | {speed * flop / peak:.1%} | {memory / 1e9:.1f}"
                except (torch.OutOfMemoryError, JepaError) as error:
                    cells = f"{first_line(error):.60} | |"
            print(f"| ViT-{model} | {step} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
