"""Generated clips in which an image of the bundled sample glides across the frame."""

import numpy as np

from ..image_set import Description, ImageSet, Labels
from ..rng import Purpose, generator
from .sample import GARMENTS, ArrayImages, open_sample
from .source import Source, Split

SIDE = 32
FRAMES = 8
SPEEDS = (2, 3)  # pixels a frame
DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}
CAPTIONS = ("{garment} moving {direction}", "a video of {garment} that slides {direction}")


class MovingImages(ImageSet):
    """Clips labelled by direction of motion. An image starts anywhere and wraps around, so no one frame shows it."""

    def __init__(self, images: np.ndarray, seed: int) -> None:
        margin = (SIDE - images.shape[-1]) // 2
        self.images = np.pad(images, ((0, 0), (margin, margin), (margin, margin)))
        random = generator(seed, Purpose.SUBSET)
        directions = random.permutation(len(images)) % len(DIRECTIONS)
        self.labels = Labels(directions, list(DIRECTIONS))
        self.starts = random.integers(SIDE, size=(len(images), 2))
        self.velocities = np.array(list(DIRECTIONS.values()))[directions] * random.choice(SPEEDS, (len(images), 1))

    def __len__(self) -> int:
        return len(self.images)

    def fetch(self, index: int) -> np.ndarray:
        """Generate a clip of shape (frames, height, width, 1)."""
        shifts = self.starts[index] + np.arange(FRAMES)[:, None] * self.velocities[index]
        rows, columns = (np.arange(SIDE) - shifts.T[..., None]) % SIDE
        return self.images[index][rows[:, :, None], columns[:, None, :], None]


def open_video_sample(with_captions: bool = False) -> Source:
    splits: dict[str, Split] = {}
    for seed, (name, stills) in enumerate(open_sample().splits.items()):
        assert isinstance(stills, ArrayImages) and stills.labels
        clips = splits[name] = MovingImages(stills.images, seed)
        if with_captions and clips.labels:
            clips.descriptions = [
                _described(GARMENTS[garment], clips.labels.names[direction])
                for garment, direction in zip(stills.labels.ids, clips.labels.ids, strict=True)
            ]
    name = "generated clips of moving Fashion-MNIST images (Zalando Research, MIT licence)"
    return Source(splits, name + ", with generated captions" * with_captions)


def _described(garment: str, direction: str) -> Description:
    captions = tuple(caption.format(garment=garment, direction=direction) for caption in CAPTIONS)
    return Description(captions, verb=direction, nouns=frozenset([garment]))
