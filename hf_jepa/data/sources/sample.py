"""The sample of Fashion-MNIST that ships with the package."""

from pathlib import Path

import numpy as np

from ..image_set import Description, ImageSet, Labels
from .source import Source, Split

SAMPLE_FILE = Path(__file__).parent / "fashion_mnist" / "sample.npz"
LABEL_NAMES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
GARMENTS = (  # as generated captions name them
    *("a t-shirt", "a pair of trousers", "a pullover", "a dress", "a coat"),
    *("a sandal", "a shirt", "a sneaker", "a bag", "an ankle boot"),
)


class ArrayImages(ImageSet):
    def __init__(self, images: np.ndarray, labels: Labels | None = None) -> None:
        self.images = images
        self.labels = labels

    def __len__(self) -> int:
        return len(self.images)

    def fetch(self, index: int) -> np.ndarray:
        return self.images[index]


def open_sample(with_captions: bool = False) -> Source:
    with np.load(SAMPLE_FILE, allow_pickle=False) as arrays:
        splits: dict[str, Split] = {
            split: ArrayImages(
                arrays[f"{split}_images"],
                Labels(arrays[f"{split}_labels"].astype(np.int64), LABEL_NAMES, are_declared=True),
            )
            for split in ("train", "test")
        }
    for images in splits.values() if with_captions else ():
        assert isinstance(images, ArrayImages) and images.labels
        images.descriptions = [Description((f"a photo of {GARMENTS[label]}",)) for label in images.labels.ids]
    name = "a sample of Fashion-MNIST (Zalando Research, MIT licence)"
    return Source(splits, name + ", with generated captions" * with_captions)
