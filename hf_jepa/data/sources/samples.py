"""The bundled sample of Fashion-MNIST, and generated clips in which its images glide across the frame."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from ...common.errors import HoldsVideos
from ..rng import Purpose, generator
from ..settings import SAMPLE, VIDEO_SAMPLE
from ..table import Description, Fetched, Item, SampleTable
from .source import Parts, Source

SAMPLE_FILE = Path(__file__).parent / "fashion_mnist" / "sample.npz"
SPLITS = ("train", "test")
LABEL_NAMES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
GARMENTS = (  # as generated captions name them
    *("a t-shirt", "a pair of trousers", "a pullover", "a dress", "a coat"),
    *("a sandal", "a shirt", "a sneaker", "a bag", "an ankle boot"),
)
CREDIT = "(Zalando Research, MIT licence)"
SIDE, FRAMES = 32, 8
SPEEDS = (2, 3)  # pixels a frame
DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
CAPTIONS = ("{garment} moving {direction}", "a video of {garment} that slides {direction}")


def image_rows(source: Source) -> Parts:
    _name(source, f"a sample of Fashion-MNIST {CREDIT}")
    parts = Parts()
    for split in SPLITS:
        rows = []
        for number, (image, label) in enumerate(zip(*_arrays(split), strict=True)):
            description = Description((f"a photo of {GARMENTS[label]}",)) if source.settings.reads_captions else None
            rows.append(Item(number, LABEL_NAMES[label], Fetched(image), description=description, split=split))
        parts.append(SampleTable.of(rows, LABEL_NAMES))
    return parts


def clip_rows(source: Source) -> Parts:
    """Clips labelled by direction of motion. An image starts anywhere and wraps around, so no one frame shows it."""
    if not source.settings.is_video:
        raise HoldsVideos(f"{VIDEO_SAMPLE} holds videos.")
    _name(source, f"generated clips of moving Fashion-MNIST images {CREDIT}")
    parts = Parts()
    for seed, split in enumerate(SPLITS):
        (images, labels), random, rows = _arrays(split), generator(seed, Purpose.SUBSET), []
        directions = random.permutation(len(images)) % len(DIRECTIONS)
        starts, speeds = random.integers(SIDE, size=(len(images), 2)), random.choice(SPEEDS, (len(images), 1))
        for number, image in enumerate(images):
            direction, garment = list(DIRECTIONS)[directions[number]], GARMENTS[labels[number]]
            captions = tuple(caption.format(garment=garment, direction=direction) for caption in CAPTIONS)
            description = (
                Description(captions, direction, frozenset([garment])) if source.settings.reads_captions else None
            )
            fetch = partial(_clip, image, starts[number], speeds[number] * DIRECTIONS[direction])
            rows.append(Item(number, direction, fetch, description=description, split=split))
        parts.append(SampleTable.of(rows, list(DIRECTIONS)))
    return parts


SAMPLES: dict[str, Callable[[Source], Parts]] = {SAMPLE: image_rows, VIDEO_SAMPLE: clip_rows}


def _arrays(split: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(SAMPLE_FILE, allow_pickle=False) as arrays:
        return arrays[f"{split}_images"], arrays[f"{split}_labels"]


def _name(source: Source, name: str) -> None:
    source.public_name = f"{name}, with generated captions" if source.settings.reads_captions else name


def _clip(image: np.ndarray, start: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """Generate a clip of shape (frames, height, width, 1)."""
    shifts = start + np.arange(FRAMES)[:, None] * velocity
    rows, columns = (np.arange(SIDE) - shifts.T[..., None]) % SIDE
    return np.pad(image, (SIDE - len(image)) // 2)[rows[:, :, None], columns[:, None, :], None]
