"""Colour jitter, blur and solarization, for a whole batch at once."""

import math

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

JITTER_CHANCE, GREY_CHANCE, BLUR_CHANCE, SOLARIZE_CHANCE = 0.8, 0.2, 0.5, 0.2
BLUR_SIGMA = (0.1, 2.0)
# To luma and two axes of chroma, in whose plane hue is an angle and saturation a length
YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def distorted(views: Tensor, strength: float, uniform: np.ndarray) -> Tensor:
    """Apply colour jitter and random greyscale to `views` (batch, ..., 3, h, w), as one affine map for each view.

    The jitter changes brightness, contrast, saturation and hue. `uniform` (batch, 6) holds random numbers in [0, 1).
    """
    amounts = strength * (2 * uniform[:, 2:].T - 1) * (uniform[:, 0] < JITTER_CHANCE)
    brightness, contrast, saturation = np.maximum(0, 1 + 0.8 * amounts[:3])
    chroma = saturation * (uniform[:, 1] >= GREY_CHANCE) * np.exp(2j * math.pi * 0.2 * amounts[3])
    turns = np.zeros((len(views), 3, 3))
    turns[:, 0, 0] = 1
    turns[:, 1:, 1:] = np.moveaxis(np.array([[chroma.real, -chroma.imag], [chroma.imag, chroma.real]]), -1, 0)
    matrices = np.linalg.inv(YIQ) @ turns @ YIQ * (brightness * contrast)[:, None, None]

    by_channel = views.movedim(-3, 1)
    pixels = by_channel.flatten(2).float()
    offsets = pixels.mean(dim=(1, 2)) * torch.from_numpy(brightness * (1 - contrast)).float()
    pixels = torch.baddbmm(offsets.view(-1, 1, 1), torch.from_numpy(matrices).float(), pixels)
    return pixels.round_().clamp_(0, 255).byte().view(by_channel.shape).movedim(1, -3)


def blurred(views: Tensor, uniform: np.ndarray) -> Tensor:
    """Apply Gaussian blur to a random half of `views`. `uniform` (batch, 2) holds random numbers in [0, 1)."""
    views = views.clone()
    for row in np.flatnonzero(uniform[:, 0] < BLUR_CHANCE):
        sigma = float(np.interp(uniform[row, 1], (0, 1), BLUR_SIGMA))
        radius = min(math.ceil(3 * sigma), views.shape[-1] - 1)
        views[row] = TF.gaussian_blur(views[row], [2 * radius + 1] * 2, [sigma] * 2)
    return views


def solarized(views: Tensor, uniform: np.ndarray) -> Tensor:
    """Solarize a random fifth of `views`. `uniform` (batch,) holds random numbers in [0, 1)."""
    chosen = torch.from_numpy(uniform < SOLARIZE_CHANCE)
    return views.index_put((chosen,), TF.solarize(views[chosen], 128))
