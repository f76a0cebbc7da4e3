"""A look at a few images, from which the plan takes sizes and pixel statistics."""

import statistics
from dataclasses import dataclass

import torch
from torchvision.transforms.v2 import functional as TF

from .draws import Purpose, generator
from .image_set import ImageSet

MOST_IMAGES = 256
FEWEST_IMAGES = 16
MOST_PIXELS = 50_000_000  # bounds the time that large photographs take


@dataclass(frozen=True)
class Survey:
    images: int
    short_side: int  # the median
    mean: list[float]
    std: list[float]


def survey(images: ImageSet) -> Survey:
    sides, pixels, seen = [], [], 0
    for index in generator(0, Purpose.SUBSET).choice(len(images), min(len(images), MOST_IMAGES), replace=False):
        image = images.read(int(index))
        sides.append(min(image.shape[-2:]))
        # Picking pixels keeps their variance, which averaging them would not.
        thumbnail = TF.resize(image, [32, 32], TF.InterpolationMode.NEAREST_EXACT)
        pixels.append(TF.to_dtype(thumbnail, torch.float64, scale=True).flatten(1))
        seen += image[0].numel()
        if seen > MOST_PIXELS and len(sides) >= FEWEST_IMAGES:
            break
    std, mean = torch.std_mean(torch.cat(pixels, dim=1), dim=1)
    std = torch.where(std > 1e-6, std, 1.0)  # a constant channel
    return Survey(len(images), statistics.median_low(sides), _rounded(mean), _rounded(std))


def _rounded(values: torch.Tensor) -> list[float]:
    return [float(f"{value:.4g}") for value in values.tolist()]
