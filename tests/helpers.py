"""Small data and ways to run the command line."""

import io
import json
import os
import runpy
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from hf_jepa.cli import main
from hf_jepa.common.machine import Machine
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.survey import Survey
from hf_jepa.data.table import Fetched, Item, SampleTable
from hf_jepa.objectives.facts import RunFacts

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"

TINY = {
    "objective.name": "ijepa",
    "model.image_size": 16,
    "model.patch_size": 4,
    "model.hidden_size": 16,
    "model.num_hidden_layers": 2,
    "model.num_attention_heads": 2,
    "per_device_train_batch_size": 8,
    "max_steps": 4,
    "logging_steps": 1,
    "eval_steps": 0,
    "num_threads": 1,
    "disable_tqdm": True,
}
_TINY_GENERATOR = {"objective.hidden_size": 16, "objective.num_hidden_layers": 1, "objective.sampling_steps": 3}
_TINY_GENERATOR |= {"ema_momentum": 0.5}  # so that a few steps reach the export
TINY_SLOTS = _TINY_GENERATOR | {"objective.name": "slots", "objective.num_slots": 4, "objective.slot_dim": 4}
TINY_PRIOR = _TINY_GENERATOR | {"objective.name": "prior", "objective.head_layers": 1, "objective.eval_samples": 4}


def picture(seed, width=24, height=20):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def write_pictures(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(root / name)
    return root


def read_file(path, **settings):
    return ImageReader(DataSettings(**settings), 16).read(Item(path.name, None, lambda: path))


def flags(settings):
    """Command-line words for `settings`. None leaves a key out."""
    return [word for key, value in settings.items() if value is not None for word in (f"--{key}", str(value))]


def tiny_flags(data, out, settings=None):
    return flags({**TINY, "data.train": data, "output_dir": out, **(settings or {})})


def train_tiny(data, out, settings=None):
    """Through the command line, in this process."""
    assert main(["train", *tiny_flags(data, out, settings)]) == 0
    return out


def run_command(*words):
    """`hf-jepa` in this process, which spares its imports. Returns what `run_python` would."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
        code = main(list(map(str, words)))
    return subprocess.CompletedProcess(words, code, out.getvalue(), errors.getvalue())


def run_script(path, *arguments):
    """Also in this process. Returns what it printed."""
    with mock.patch.object(sys, "argv", [str(path), *map(str, arguments)]), redirect_stdout(io.StringIO()) as out:
        runpy.run_path(str(ROOT / path), run_name="__main__")
    return out.getvalue()


def run_python(*arguments, env=None, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env={**os.environ, **(env or {})}, cwd=cwd, capture_output=True, text=True, timeout=300
    )


def read_metrics(folder, having="loss"):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if having in line]


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


def assert_same_weights(first, second, tolerance=0.0):
    first, second = (load_file(folder / "model.safetensors") for folder in (first, second))
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def repeatable_log(folder):
    """Every line of the log, less what the clock and the allocator decide."""
    measured = ("step_seconds", "data_wait_seconds", "images_per_second", "peak_memory_gb")
    return [{key: line[key] for key in line if key not in measured} for line in read_metrics(folder, "step")]


def assert_same_run(first, second, tolerance=0.0):
    """The log, the export, and all weights in the last checkpoint."""
    assert repeatable_log(second) == [pytest.approx(line, abs=tolerance, rel=0) for line in repeatable_log(first)]
    assert_same_weights(first, second, tolerance)
    name = f"checkpoint-{read_metrics(first)[-1]['step']}/weights.safetensors"
    torch.testing.assert_close(load_file(first / name), load_file(second / name), atol=tolerance, rtol=0)


def checkpoint_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*") if "." not in path.name)


def write_stripes(root, per_class=30):
    """Noisy pictures of three classes, which differ in their colour and in which half of them is brighter."""
    random = np.random.default_rng(0)
    for number in range(3 * per_class):
        pixels = random.integers(0, 128, (16, 16, 3))
        pixels[8 * (number % 3 == 1) :][:8, :, number % 3] += random.integers(20, 127)
        (root / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(root / "abc"[number % 3] / f"{number}.png")
    return root


def table_of(images, labels):
    return SampleTable.of(Item(row, None, Fetched(image)) for row, image in enumerate(images)).with_labels(labels)


def objective_of(recipe, **facts):
    """Build the objective of a resolved recipe, with no data."""
    survey = Survey(1000, 32, [0.5] * 3, [0.25] * 3)
    return recipe.build(RunFacts(Machine("cpu", "CPU", 2, 10**10), survey, **facts)).objective
