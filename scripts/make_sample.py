"""Rebuild the bundled sample: the first 500 training and 100 test images of each Fashion-MNIST class.

Usage: python scripts/make_sample.py FOLDER, where FOLDER holds the four `*-ubyte.gz` files of
https://github.com/zalandoresearch/fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

from hf_jepa.data.sources.samples import LABEL_NAMES, SAMPLE_FILE


def read_split(folder: Path, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """Images (n, 28, 28) and labels (n,) of the split whose files start with `prefix`."""
    images = gzip.decompress((folder / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8, offset=8)


def main(folder: Path) -> None:
    arrays: dict[str, np.ndarray] = {}
    for split, prefix, per_class in (("train", "train", 500), ("test", "t10k", 100)):
        images, labels = read_split(folder, prefix)
        firsts = [np.flatnonzero(labels == label)[:per_class] for label in range(len(LABEL_NAMES))]
        rows = np.sort(np.concatenate(firsts))
        arrays |= {f"{split}_images": images[rows], f"{split}_labels": labels[rows]}
    np.savez_compressed(SAMPLE_FILE, allow_pickle=False, **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
