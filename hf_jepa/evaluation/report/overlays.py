"""Drawing masks and heat maps over their images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageColor, ImageOps
from torch import Tensor

from .page import Gallery, Tile
from .pictures import to_picture

LARGEST_SIDE = 1024
OPACITY = 0.6
GOLDEN_ANGLE = 137.5  # keeps the hues of neighbouring classes apart
COOL, HOT = 0.7, 1.3  # of the threshold: where a heat map's colour begins, and where it is strongest


def mask_gallery(shown: Sequence[tuple[str, Tensor, np.ndarray, np.ndarray]], names: Sequence[str]) -> list[Gallery]:
    """Each of `shown` has an image's name, its pixels, its mask and the predicted one."""
    hues = [
        ImageColor.getrgb(f"hsv({GOLDEN_ANGLE * number % 360},85%,{100 - 25 * (number % 3)}%)")
        for number in range(len(names))
    ]
    palette = np.array([*hues, (0, 0, 0)], dtype=np.uint8)  # The last is for ignored pixels.

    def overlay(image: Tensor, classes: np.ndarray) -> Image.Image:
        picture = _shrunk(image)
        colours = Image.fromarray(palette[classes]).resize(picture.size, Image.Resampling.NEAREST)
        return Image.blend(ImageOps.grayscale(picture).convert("RGB"), colours, OPACITY)

    rows = [
        [Tile(_shrunk(image), "", name) for name, image, _, _ in shown],
        [Tile(overlay(image, mask), "mask") for _, image, mask, _ in shown],
        [Tile(overlay(image, predicted), "predicted") for _, image, _, predicted in shown],
    ]
    explanation = "What a linear probe on the patch features finds, below the true masks. Each class has a colour."
    return [Gallery("Segmentation", explanation, rows)]


def heat_overlay(image: Tensor, heat: Tensor, threshold: float) -> Image.Image:
    """Tint an image from yellow to red where `heat` (height, width) nears and passes the threshold."""
    picture = _shrunk(image)
    strength = ((heat / max(threshold, 1e-6) - COOL) / (HOT - COOL)).clamp(0, 1)
    grey = Image.fromarray(strength.mul(255).byte().numpy()).resize(picture.size, Image.Resampling.BILINEAR)
    opacity = grey.point(lambda value: OPACITY * min(255, 2 * value))
    return Image.composite(ImageOps.colorize(grey, "#ffe100", "#ff0000"), picture, opacity)


def _shrunk(image: Tensor) -> Image.Image:
    picture = to_picture(image)
    picture.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
    return picture
