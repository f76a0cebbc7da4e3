"""Rendering images, masks, heat maps and patch features as PIL pictures."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageColor, ImageOps
from torch import Tensor
from torch.nn import functional as F

from .page import Gallery, Tile

UNSEEN_SHADE = 0.25
TARGET_COLOUR = (230.0, 120.0, 20.0)
LARGEST_SIDE = 1024
OPACITY = 0.6
GOLDEN_ANGLE = 137.5  # keeps the hues of neighbouring classes apart
COOL, HOT = 0.7, 1.3  # of the threshold: where a heat map's colour begins, and where it is strongest


def to_picture(image: Tensor) -> Image.Image:
    """Convert an image (channels, height, width), or the first frame of a clip, to a PIL picture.

    Floats are stretched to their own range. Of more than three channels, the first three are shown.
    """
    image = image[0] if image.ndim == 4 else image
    image = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    if image.dtype != torch.uint8:
        image = _stretched(image.float()).mul(255).round().byte()
    return Image.fromarray(image.permute(1, 2, 0).cpu().numpy())


def pca_maps(tokens: Tensor) -> list[Image.Image]:
    """Colour `tokens` (images, rows, columns, width) by their first three principal components over all images."""
    flat = tokens.flatten(0, 2).cpu().double()
    flat = flat - flat.mean(dim=0)
    directions = torch.linalg.eigh(flat.T @ flat).eigenvectors[:, -3:].flip(1)
    # A direction's sign is arbitrary, and would swap colours between two refreshes.
    directions = directions * directions.gather(0, directions.abs().argmax(0, keepdim=True)).sign()
    colours = torch.stack([_stretched(component) for component in (flat @ directions).T], dim=-1)
    return [Image.fromarray(each.numpy()) for each in colours.mul(255).byte().view(*tokens.shape[:3], 3)]


def similarity_map(tokens: Tensor, query: Tensor) -> Image.Image:
    """Draw the cosine similarity of `tokens` (rows, columns, width) to `query` (width,). Brighter is more similar."""
    similarity = F.cosine_similarity(tokens, query, dim=-1).cpu()
    grey = Image.fromarray(_stretched(similarity).mul(255).byte().numpy())
    return ImageOps.colorize(grey, "#14143c", "#fff0a0", mid="#c0406a")


def masked_picture(image: Tensor, visible: Tensor, hidden: Tensor) -> Image.Image:
    """Draw masks (rows, columns) on an image: `hidden` patches are tinted, and those in neither mask are dimmed."""
    pixels = torch.from_numpy(np.array(to_picture(image))).float()
    visible, hidden = (
        F.interpolate(mask[None, None].float(), image.shape[1:])[0, 0, ..., None] > 0 for mask in (visible, hidden)
    )
    pixels = torch.where(
        hidden, 0.35 * pixels + 0.65 * torch.tensor(TARGET_COLOUR), torch.where(visible, pixels, UNSEEN_SHADE * pixels)
    )
    return Image.fromarray(pixels.byte().numpy())


def _stretched(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-30)


def class_colours(count: int) -> list[tuple[int, ...]]:
    return [
        ImageColor.getrgb(f"hsv({GOLDEN_ANGLE * number % 360},85%,{100 - 25 * (number % 3)}%)")
        for number in range(count)
    ]


def mask_gallery(shown: Sequence[tuple[str, Tensor, np.ndarray, np.ndarray]], names: Sequence[str]) -> list[Gallery]:
    """Each of `shown` has an image's name, its pixels, its mask and the predicted one."""
    palette = np.array([*class_colours(len(names)), (0, 0, 0)], dtype=np.uint8)  # The last is for ignored pixels.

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
