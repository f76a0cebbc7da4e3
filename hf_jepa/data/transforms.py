"""The views of an image or a clip: one for evaluation, and random ones for training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from .draws import Draws
from .settings import AugmentationSettings

CROP_ASPECT = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10


def evaluation_view(image: Tensor, size: int) -> Tensor:
    """The short side resized to `size` and the centre cut out, as the exported processor does it."""
    if image.ndim == 4:
        return clip_views(image, size, 1)[0]
    if min(image.shape[-2:]) != size:
        image = TF.resize(image, [size], InterpolationMode.BICUBIC)
    top, left = (image.shape[-2] - size) // 2, (image.shape[-1] - size) // 2
    return image[..., top : top + size, left : left + size]


def clip_views(clip: Tensor, size: int, crops: int) -> list[Tensor]:
    """One crop as the stock video processor makes it, with a margin cut off, or several along the long side."""
    short_side = int(size * 256 / 224) if crops == 1 else size
    if min(clip.shape[-2:]) != short_side:
        clip = TF.resize(clip, [short_side])
    spare = np.array(clip.shape[-2:]) - size
    corners = [spare // 2] if crops == 1 else [crop * (spare // (crops - 1)) for crop in range(crops)]
    return [clip[..., top : top + size, left : left + size] for top, left in corners]


@dataclass(frozen=True)
class Augmentation:
    """Random views. torchvision's own would draw from the global generator, and so differ by worker."""

    size: int
    settings: AugmentationSettings

    def __call__(self, images: Sequence[Tensor], draws: Draws) -> Tensor:
        """One view of each image, as (batch, channels, size, size). All frames of a clip get the same draws."""
        settings = self.settings
        if settings.crop_scale[0] < 1:
            views = list(map(self._crop, images, draws.uniform(CROP_ATTEMPTS + 1, 2)))
        else:
            views = [evaluation_view(image, self.size) for image in images]
        if settings.horizontal_flip:
            views = [view.flip(-1) if u < 0.5 else view for view, u in zip(views, draws.uniform(), strict=True)]
        if settings.color_distortion:
            views = list(map(self._distort_colours, views, draws.uniform(10)))
        if settings.gaussian_blur:
            views = list(map(self._blur, views, draws.uniform(2)))
        return torch.stack(views)

    def _crop(self, image: Tensor, uniform: np.ndarray) -> Tensor:
        height, width = image.shape[-2:]
        (down, across), *attempts = uniform.tolist()
        for area_draw, aspect_draw in attempts:
            area = height * width * _between(*self.settings.crop_scale, area_draw)
            aspect = math.exp(_between(math.log(CROP_ASPECT[0]), math.log(CROP_ASPECT[1]), aspect_draw))
            rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < rows <= height and 0 < columns <= width:
                break
        else:  # A long, thin image: take the largest crop of an allowed shape.
            rows, columns = (
                min(height, round(width / CROP_ASPECT[0])),
                min(width, round(height * CROP_ASPECT[1])),
            )
        top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
        return TF.resized_crop(image, top, left, rows, columns, [self.size, self.size])

    def _distort_colours(self, view: Tensor, uniform: np.ndarray) -> Tensor:
        jitter, grey, amounts, order = uniform[0], uniform[1], 2 * uniform[2:6] - 1, uniform[6:].argsort()
        strength = self.settings.color_distortion
        if jitter < 0.8:
            adjustments = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
            factors = [*np.maximum(0, 1 + 0.8 * strength * amounts[:3]), 0.2 * strength * amounts[3]]
            for index in order:
                view = adjustments[index](view, float(factors[index]))
        return TF.rgb_to_grayscale(view, num_output_channels=3) if grey < 0.2 else view

    def _blur(self, view: Tensor, uniform: np.ndarray) -> Tensor:
        if uniform[0] >= 0.5:
            return view
        sigma = _between(0.1, 2.0, float(uniform[1]))
        radius = min(math.ceil(3 * sigma), self.size - 1)
        return TF.gaussian_blur(view, [2 * radius + 1] * 2, [sigma] * 2)


def _between(low: float, high: float, uniform: float) -> float:
    return low + (high - low) * uniform


class Normalize(nn.Module):
    """Batches travel as uint8, a quarter of the bytes, and become `pixel_values` on the device."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).float().view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (TF.to_dtype(images, torch.float32, scale=True) - self.mean) / self.std
