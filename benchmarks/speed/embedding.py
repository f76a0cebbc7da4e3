"""Images a second from a folder of JPEGs to DINOv2-small's features, by `embed` and by plain transformers."""

import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import pipeline

from benchmarks.speed.loader import write_photos
from benchmarks.speed.timing import Rates, alternate
from benchmarks.speed.workload import IN_BF16, has_bf16
from hf_jepa import embed

MODEL = "facebook/dinov2-small"
FILES, FEW_FILES = 128, 10
PLAIN_SCRIPT = """
import pathlib, sys
import numpy, torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

name, folder, out = sys.argv[1:]
images = [Image.open(file).convert("RGB") for file in pathlib.Path(folder).iterdir()]
inputs = AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
with torch.no_grad():
    numpy.save(out, AutoModel.from_pretrained(name)(**inputs).last_hidden_state[:, 1:].mean(1).numpy())
"""


def measure(rounds: int) -> Rates:
    """`embed` loads the model each time, and the pipeline only once."""
    with tempfile.TemporaryDirectory() as temporary, contextlib.redirect_stdout(io.StringIO()):
        photos = write_photos(Path(temporary, "photos"), FILES)

        def stock(dtype: torch.dtype) -> Iterator[object]:
            extract = pipeline("image-feature-extraction", model=MODEL, dtype=dtype)
            while True:
                yield extract(list(map(str, photos.iterdir())), batch_size=16, return_tensors=True)

        contenders = {"plain": stock(torch.float32), "hf_jepa": (embed(MODEL, photos) for _ in itertools.count())}
        if has_bf16():
            contenders["plain" + IN_BF16] = stock(torch.bfloat16)
        return alternate(contenders, 1, FILES, rounds)


def measure_with_start_up(rounds: int) -> Rates:
    """A few pictures, each time in a new process."""

    def runs(*arguments: str | Path) -> Iterator[object]:
        while True:
            yield subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    with tempfile.TemporaryDirectory() as temporary:
        photos, out = write_photos(Path(temporary, "photos"), FEW_FILES), Path(temporary, "features.npy")
        contenders = {
            "plain": runs("-c", PLAIN_SCRIPT, MODEL, photos, out.with_stem("plain")),
            "hf_jepa": runs("-m", "hf_jepa", "embed", MODEL, photos, "--out", out),
        }
        return alternate(contenders, 1, FEW_FILES, rounds)
