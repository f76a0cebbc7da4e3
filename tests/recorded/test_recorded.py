"""Each command prints and writes what is recorded in `expected/`, up to rounding.

A change that is meant records anew, and shows as a diff: `RECORD=1 pytest tests/recorded`.
"""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image
from safetensors.numpy import load_file

from tests.helpers import run_command
from tests.recorded.cases import CASES, write_inputs

EXPECTED = Path(__file__).with_name("expected")
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
UNREPEATABLE_KEYS = (
    *("step_seconds", "data_wait_seconds", "images_per_second", "peak_memory_gb", "milliseconds"),
    *("hf_jepa_run_id", "hf_jepa_version", "transformers_version"),
)
UNREPEATABLE_TEXT = {
    r"(?m)^.*(\r|%\||it/s|s/it).*\n": "",  # progress bars
    r"(?m)^(Largest difference.*?:).*": r"\1 ...",
    r" +\|": " |",  # The widths of a table's columns follow its numbers.
    r"-+ \|": "- |",
    r"(?m)^(\|.*\| [\d,.]+[kM]? \|) [\d,.e-]+ \|$": r"\1 ... |",  # milliseconds, after the parameters
    r"[\d.,]+ (ms|times as (fast|long))\b": r"... \1",
}
LEFT_OUT = ("best", "checkpoint-*", "report.html", ".lock", "*.py", "tokenizer*.json")


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("recorded"))


def flat(value, name=""):
    """A line for each value of some JSON."""
    if not isinstance(value, dict):
        return [f"{name}: {json.dumps(value)}"]
    kept = {key: each for key, each in value.items() if key not in UNREPEATABLE_KEYS}
    return [line for key, each in kept.items() for line in flat(each, f"{name}.{key}".lstrip("."))]


def summary(array):
    """Any value that changes or moves changes the sum, which is weighted by position."""
    values = np.asarray(array, dtype=float).ravel()
    weights = np.random.default_rng(0).uniform(size=values.size)
    return f"{list(array.shape)} root mean square {np.sqrt(np.mean(values**2)):.4f}, {np.mean(weights * values):.4f}"


def described(path):
    if path.suffix == ".safetensors":
        return [f"{name} {summary(array)}" for name, array in load_file(path).items()]
    if path.suffix == ".npy":
        return [summary(row) for row in np.load(path)]
    if path.suffix == ".parquet":
        return list(map(json.dumps, pyarrow.parquet.read_table(path).to_pylist()))
    if path.suffix == ".png":
        return [f"{Image.open(path).size}, mean {np.mean(Image.open(path)) / 255:.2f}"]
    if path.suffix == ".onnx":
        return []
    if path.suffix == ".json":
        return flat(json.loads(path.read_text()))
    if path.suffix == ".jsonl":
        return [", ".join(flat(json.loads(line))) for line in path.read_text().splitlines()]
    return path.read_text().splitlines()


def transcript(words, printed):
    lines = [f"$ hf-jepa {words}", *printed.split("\n")]
    for path in sorted(filter(Path.is_file, Path("out").rglob("*"))):
        if not any(Path(part).match(pattern) for part in path.parts for pattern in LEFT_OUT):
            lines += ["", f"==> {path.as_posix()}", *described(path)]
    text = "\n".join(lines).replace(f"{Path.cwd()}/", "") + "\n"
    for pattern, replacement in UNREPEATABLE_TEXT.items():
        text = re.sub(pattern, replacement, text)
    return re.sub(r"-?\d+\.\d{6,}(e-?\d+)?", lambda number: str(float(f"{float(number[0]):.5g}")), text)


def is_close(now, then):
    if then.lstrip("-").isdecimal() and now.lstrip("-").isdecimal():
        return now == then
    digits = max(len(each.partition("e")[0].partition(".")[2]) for each in (now, then))
    last_digit = 10.0 ** (int(then.partition("e")[2] or 0) - digits)
    return abs(float(now) - float(then)) <= max(1.1 * last_digit, 1e-3 * abs(float(then)), 1e-4)


def rounded_like(line, recorded):
    """`recorded` if `line` differs from it only by rounding, so that a failure shows only what has changed."""
    now, then = NUMBER.split(line), NUMBER.split(recorded)
    return recorded if now[::2] == then[::2] and all(map(is_close, now[1::2], then[1::2])) else line


@pytest.mark.parametrize("name", CASES)
def test_a_command_gives_what_is_recorded(name, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    shutil.rmtree("out", ignore_errors=True)
    done = run_command(*CASES[name].split())
    assert done.returncode == 0, done.stderr
    text, path = transcript(CASES[name], done.stdout), EXPECTED / f"{name}.txt"
    recorded = path.read_text().splitlines() if path.exists() else []
    lines = text.splitlines()
    lines[: len(recorded)] = map(rounded_like, lines, recorded)
    if os.environ.get("RECORD"):
        path.write_text("\n".join(lines) + "\n")
        pytest.skip("recorded anew")
    assert "\n".join(lines) == "\n".join(recorded)


@pytest.mark.parametrize(
    ("line", "is_same"),
    [("loss 0.5124 at 4", True), ("loss 0.5141 at 4", False), ("loss 0.5123 at 5", False), ("kNN 0.5123 at 4", False)],
)
def test_only_rounding_is_forgiven(line, is_same):
    assert (rounded_like(line, "loss 0.5123 at 4") == "loss 0.5123 at 4") == is_same
