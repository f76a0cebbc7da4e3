"""How start-up grows with the number of files, and whether a stream's memory stays flat.

Usage: python -m benchmarks.data_scale SCRATCH, where SCRATCH has room for a million hard links.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

FOLDER_SIZES = (100, 10_000, 100_000, 1_000_000)
CLASSES = 100
SHARDS, IMAGES_IN_A_SHARD, STREAM_STEPS, BATCH = 20, 10_000, 1600, 128
SMALL_MODEL = ["--model.hidden_size", "16", "--model.num_hidden_layers", "1", "--eval_steps", "0", "--disable_tqdm"]


def jpeg(seed: int) -> bytes:
    pixels = np.random.default_rng(seed).integers(256, size=(32, 32, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def make_folder(root: Path, files: int) -> Path:
    for label in range(CLASSES):
        (folder := root / f"class-{label:03}").mkdir(parents=True)
        (first := folder / "image-0.jpg").write_bytes(jpeg(label))
        for number in range(1, files // CLASSES):
            os.link(first, folder / f"image-{number}.jpg")
    return root


def make_shards(root: Path) -> Path:
    root.mkdir()
    with tarfile.open(first := root / "0.tar", "w") as tar:
        for number in range(IMAGES_IN_A_SHARD):
            entry = tarfile.TarInfo(f"{number}.jpg")
            entry.size = len(content := jpeg(number))
            tar.addfile(entry, io.BytesIO(content))
    for shard in range(1, SHARDS):
        os.link(first, root / f"{shard}.tar")
    return root


def watch(data: Path, out: Path, *flags: str) -> dict[int, tuple[float, float]]:
    """Seconds since the start and peak memory in GB, as each logged step is first seen."""
    command = [sys.executable, "-m", "hf_jepa", "train", "--data.train", str(data), "--output_dir", str(out)]
    started, seen = time.monotonic(), dict[int, tuple[float, float]]()
    with psutil.Popen([*command, *SMALL_MODEL, *flags], stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            time.sleep(0.05)
            lines = (out / "metrics.jsonl").read_text().split("\n")[:-1] if (out / "metrics.jsonl").exists() else []
            for line in map(json.loads, lines):
                if "loss" in line and line["step"] not in seen:
                    seen[line["step"]] = (time.monotonic() - started, line["peak_memory_gb"])
    return seen


def main(scratch: Path) -> None:
    watch(make_folder(scratch / "warm-up", 100), scratch / "run", "--max_steps", "1")
    for files in FOLDER_SIZES:
        folder = make_folder(scratch / str(files), files)
        seconds, memory = watch(folder, scratch / f"run-{files}", "--max_steps", "1")[1]
        print(f"{files:>9,} files: step 1 after {seconds:.1f} s, peak memory {memory:.2f} GB", flush=True)
    flags = ["--data.streaming", "--max_steps", str(STREAM_STEPS), "--per_device_train_batch_size", str(BATCH)]
    logged = watch(make_shards(scratch / "shards"), scratch / "run-stream", *flags, "--logging_steps", "200")
    for step, (_, memory) in logged.items():
        print(f"stream, after {step * BATCH:>7,} images: peak memory {memory:.3f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        main(Path(folder))
