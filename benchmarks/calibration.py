"""Whether the promises of `predict` and `anomalies` hold on new scenes, when the given pictures have copies.

Usage: python -m benchmarks.calibration [SETS]
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

from hf_jepa import anomalies, predict

SIDE, NEW_SCENES = 16, 300
LAYOUTS = ("no copies", "exact copies", "near copies", "near copies, shuffled", "frames in folders")
SHOT_NOISE = {"exact copies": 0, "frames in folders": 30}  # in grey levels, where scenes differ by about 57


class Outcome(NamedTuple):
    is_covered: bool  # whether the interval of `predict` holds the accuracy on new scenes
    error: float  # of the expected accuracy
    false_alarms: float  # the share of new good pictures that `anomalies` flags


def write_model(folder: Path) -> Path:
    """A small encoder with random weights. The promises must hold for any."""
    torch.manual_seed(0)
    config = Dinov2Config(image_size=SIDE, patch_size=4, hidden_size=48, num_attention_heads=2, num_hidden_layers=1)
    Dinov2Model(config).save_pretrained(folder)
    BitImageProcessor(size={"shortest_edge": SIDE}, crop_size={"height": SIDE, "width": SIDE}).save_pretrained(folder)
    return folder


def try_set(model: Path, layout: str, seed: int) -> Outcome:
    """Generate 30 to 100 scenes of two to four classes, which differ by a faint pattern, and shoot each a few times."""
    random = np.random.default_rng(seed)
    classes, count = int(random.integers(2, 5)), int(random.integers(30, 101))
    patterns = np.tile(random.normal(0, random.uniform(0, 8), (classes, 4, 4, 3)), (1, 4, 4, 1))

    def scene(label: int) -> np.ndarray:
        return 128 + patterns[label] + random.normal(0, 40, (SIDE, SIDE, 3))

    def shot(pixels: np.ndarray) -> np.ndarray:
        return random.normal(pixels, SHOT_NOISE.get(layout, 4)).clip(0, 255).astype(np.uint8)

    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        for number in range(count):
            pixels = scene(label := number % classes)
            for take in range(1 if layout == "no copies" else random.integers(2, 7)):
                name = f"clip{number}/{take}" if layout == "frames in folders" else f"{number}_{take}"
                path = Path(scratch, str(label), f"{random.integers(10**9) if 'shuffled' in layout else name}.png")
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(shot(pixels)).save(path)
        labels = [number % classes for number in range(NEW_SCENES)]
        new = [shot(scene(label)) for label in labels]
        predicted = predict(model, new, train=scratch)
        found = anomalies(model, new, good=scratch, label_column="off", image_size=SIDE)
    accuracy = float(np.mean(np.array(predicted.labels, dtype=int) == labels))
    low, high = predicted.expected["interval"]
    return Outcome(
        low <= accuracy <= high, predicted.expected["accuracy"] - accuracy, found.results["anomalies"] / len(new)
    )


def main(sets: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch))
        outcomes = np.array([try_set(model, LAYOUTS[seed % len(LAYOUTS)], seed) for seed in range(sets)])
    rows = {layout: outcomes[number :: len(LAYOUTS)] for number, layout in enumerate(LAYOUTS)} | {"all": outcomes}
    print(
        "| Given pictures | Interval holds | Expected less true accuracy | Good pictures flagged |\n|---|---|---|---|"
    )
    for name, own in rows.items():
        covered, error, false_alarms = own.mean(axis=0)
        print(f"| {name.capitalize()} | {covered:.1%} | {100 * error:+.1f} points | {false_alarms:.1%} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
