"""Write Fashion-MNIST for the learning benchmarks, as `train.parquet` and `test.parquet`.

Usage: python -m scripts.fashion_mnist_tables FOLDER OUT, where FOLDER holds the four `*-ubyte.gz` files.
"""

import sys
from pathlib import Path

from datasets import ClassLabel, Dataset
from PIL import Image

from hf_jepa.data.sources.samples import LABEL_NAMES
from scripts.make_sample import read_split

if __name__ == "__main__":
    folder, out = map(Path, sys.argv[1:])
    out.mkdir(parents=True, exist_ok=True)
    for split, prefix in (("train", "train"), ("test", "t10k")):
        images, labels = read_split(folder, prefix)
        table = Dataset.from_dict({"image": list(map(Image.fromarray, images)), "label": labels.tolist()})
        table.cast_column("label", ClassLabel(names=list(LABEL_NAMES))).to_parquet(out / f"{split}.parquet")
