"""Images a second from a folder of JPEGs to features, by `hf_jepa.embed` and by the stock pipeline."""

import contextlib
import io
import itertools
import tempfile
from pathlib import Path

from transformers import pipeline

from benchmarks.speed.loader import write_photos
from benchmarks.speed.timing import Rates, alternate
from benchmarks.speed.workload import IMAGE_SIZE
from hf_jepa import Recipe, embed, train

FILES = 128


def measure(rounds: int) -> Rates:
    """`embed` loads the model each time, and the pipeline only once."""
    with tempfile.TemporaryDirectory() as temporary, contextlib.redirect_stdout(io.StringIO()):
        photos, model = write_photos(Path(temporary, "photos"), FILES), Path(temporary, "model")
        shape = {"model.size": "small", "model.image_size": IMAGE_SIZE, "data.knn_bank_size": 2}
        train(Recipe.from_layers(shape, {"data.train": photos, "output_dir": model, "max_steps": 0}))
        stock, files = pipeline("image-feature-extraction", model=str(model)), list(map(str, photos.iterdir()))
        contenders = {
            "plain": (stock(files, batch_size=16, return_tensors=True) for _ in itertools.count()),
            "hf_jepa": (embed(model, photos) for _ in itertools.count()),
        }
        return alternate(contenders, 1, FILES, rounds)
