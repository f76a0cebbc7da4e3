"""Images a second on one core, from ImageNet-sized JPEGs to training batches."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms

from hf_jepa import Recipe
from hf_jepa.data.layout import BatchLayout
from hf_jepa.data.loading import TrainingData
from hf_jepa.data.opening import open_data
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.transforms import Augmentation
from hf_jepa.data.unreadable import UnreadableFiles
from hf_jepa.objectives.ijepa.batches import MaskedImages, mask_sampler
from hf_jepa.objectives.ijepa.settings import IJepaSettings

from .workload import IMAGE_SIZE, PATCH_SIZE

FILES, BATCH = 512, 64
WIDTH, HEIGHT = 500, 375


def write_photos(folder: Path) -> None:
    """Parts of scikit-learn's two photographs."""
    photos, random = load_sample_images().images, np.random.default_rng(0)
    for number in range(FILES):
        photo = photos[number % len(photos)]
        top, left = random.integers(np.array(photo.shape[:2]) - (HEIGHT, WIDTH))
        Image.fromarray(photo[top : top + HEIGHT, left : left + WIDTH]).save(folder / f"{number}.jpg", quality=92)


def pillow_batches(folder: Path) -> Iterator[object]:
    crop = transforms.RandomResizedCrop(IMAGE_SIZE, scale=(0.3, 1.0))
    prepare = transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)])
    files = itertools.cycle(folder.iterdir())
    while True:
        yield torch.stack([prepare(Image.open(next(files)).convert("RGB")) for _ in range(BATCH)])


def our_batches(folder: Path) -> Iterator[object]:
    """With their masks, and as bytes, since the device normalises them."""
    settings, objective = Recipe.from_layers({"data.train": folder}).data, IJepaSettings()
    data = open_data(settings)
    build = MaskedImages(Augmentation(IMAGE_SIZE, objective), mask_sampler(objective, IMAGE_SIZE // PATCH_SIZE))
    training = TrainingData(data.feed, data.size, ImageReader(settings, IMAGE_SIZE), UnreadableFiles(0))
    return training.batches(build, BatchLayout(BATCH), seed=0)


def measure(rounds: int) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        loaders = {"pillow": pillow_batches(Path(folder)), "hf_jepa": our_batches(Path(folder))}
        rates: dict[str, list[float]] = {name: [] for name in loaders}
        for _, name in itertools.product(range(1 + rounds), loaders):
            started = time.perf_counter()
            for _ in itertools.islice(loaders[name], FILES // BATCH):
                pass
            rates[name].append(FILES / (time.perf_counter() - started))
    return {name: values[1:] for name, values in rates.items()}
