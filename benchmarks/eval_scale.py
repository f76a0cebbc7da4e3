"""The time and memory that `hf-jepa eval` takes on large sets and on many classes.

Usage: python -m benchmarks.eval_scale MODEL
"""

import sys
import time

import numpy as np
import torch

from hf_jepa import evaluate
from hf_jepa.common.machine import peak_memory
from hf_jepa.data.sources.samples import SAMPLE_FILE

CASES = ((10_000, 10), (3_000, 1_000), (100_000, 10))  # training pictures and classes
TEST_PICTURES = 2_000


class Variations:
    """The bundled pictures, shifted and with noise. Each class is a garment, or of many, one picture."""

    def __init__(self, count: int, classes: int, seed: int) -> None:
        with np.load(SAMPLE_FILE) as sample:
            self.images, labels = sample["train_images"], sample["train_labels"]
        self.seed = seed
        self.sources = np.arange(count) % (len(labels) if classes == 10 else classes)
        self.targets = (labels[self.sources] if classes == 10 else self.sources).tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        random = np.random.default_rng([self.seed, index])
        shifted = np.roll(self.images[self.sources[index]], random.integers(-2, 3, 2), axis=(0, 1))
        return (shifted + random.normal(0, 8, shifted.shape)).clip(0, 255).astype(np.uint8), self.targets[index]


if __name__ == "__main__":
    for count, classes in CASES:
        started = time.perf_counter()
        evaluate(sys.argv[1], Variations(count, classes, 0), Variations(TEST_PICTURES, classes, 1), probes=["linear"])
        seconds, memory = time.perf_counter() - started, peak_memory(torch.device("cpu")) / 1e9
        print(f"{count:,} pictures in {classes:,} classes: {seconds:.0f} s; peak memory so far {memory:.1f} GB")
