"""Colour jitter, blur and solarization of a whole batch of views (batch, ..., channels, height, width).

Each has two halves: one turns random numbers in [0, 1) into parameters, and one applies those on any device.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

JITTER_CHANCE, BLUR_CHANCE, SOLARIZE_CHANCE = 0.8, 0.5, 0.2
BLUR_SIGMA = (0.1, 2.0)
BLUR_RADIUS = math.ceil(3 * BLUR_SIGMA[1])
# To luma and two axes of chroma, in whose plane hue is an angle and saturation a length
YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def colour_maps(views: Tensor, strength: float, grey_chance: float, uniform: np.ndarray) -> Tensor:
    """Make an affine map of the colours (batch, 3, 4) for each of the 8-bit `views`, from `uniform` (batch, 6).

    It jitters brightness, contrast, saturation and hue, and may turn the view grey.
    """
    amounts = strength * (2 * uniform[:, 2:].T - 1) * (uniform[:, 0] < JITTER_CHANCE)
    brightness, contrast, saturation = np.maximum(0, 1 + 0.8 * amounts[:3])
    chroma = saturation * (uniform[:, 1] >= grey_chance) * np.exp(2j * math.pi * 0.2 * amounts[3])
    turns = np.zeros((len(views), 3, 3))
    turns[:, 0, 0] = 1
    turns[:, 1:, 1:] = np.moveaxis(np.array([[chroma.real, -chroma.imag], [chroma.imag, chroma.real]]), -1, 0)
    maps = np.empty((len(views), 3, 4), np.float32)
    maps[..., :3] = np.linalg.inv(YIQ) @ turns @ YIQ * (brightness * contrast)[:, None, None]
    # Adding up rows in a narrow type first is several times as fast as a plain mean.
    totals = views.numpy().sum(axis=-2, dtype=np.uint16 if views.shape[-2] <= 256 else np.uint32)
    maps[..., 3] = (totals.reshape(len(views), -1).mean(axis=1) / views.shape[-2] * brightness * (1 - contrast))[
        :, None
    ]
    return torch.from_numpy(maps)


def recoloured(views: Tensor, maps: Tensor) -> Tensor:
    planes = views.contiguous().view(len(views), -1, 3, views.shape[-2] * views.shape[-1]).float()
    *columns, result = maps[:, None, :, :, None].unbind(3)
    for column, plane in zip(columns, planes.split(1, dim=2), strict=True):
        result = result.addcmul(column, plane)
    return result.round_().clamp_(0, 255).byte().view(views.shape)


def blur_kernels(size: int, uniform: np.ndarray) -> Tensor:
    """Make a Gaussian kernel (batch, taps) for views of `size` px from `uniform` (batch, 2). Half change nothing."""
    sigma, most = np.interp(uniform[:, 1:], (0, 1), BLUR_SIGMA), min(BLUR_RADIUS, size - 1)
    radius, taps = np.ceil(3 * sigma) * (uniform[:, :1] < BLUR_CHANCE), np.arange(-most, most + 1)
    kernels = np.exp(-((taps / sigma) ** 2) / 2) * (abs(taps) <= radius)
    return torch.from_numpy(kernels / kernels.sum(axis=1, keepdims=True)).float()


def blurred(views: Tensor, kernels: Tensor) -> Tensor:
    planes = F.pad(views.float().reshape(1, -1, *views.shape[-2:]), [kernels.shape[1] // 2] * 4, mode="reflect")
    count = planes.shape[1]
    across = kernels[:, None].expand(-1, count // len(kernels), -1).reshape(count, 1, 1, -1)
    with torch.autocast(views.device.type, enabled=False):
        result = F.conv2d(F.conv2d(planes, across, groups=count), across.mT, groups=count).reshape(views.shape)
    return result if views.is_floating_point() else result.round_().byte()


def solarized(views: Tensor, chosen: Tensor) -> Tensor:
    """Invert the bright values of the `chosen` (batch,) among 8-bit `views`."""
    return views.where(~chosen.view(-1, *[1] * (views.ndim - 1)) | (views < 128), 255 - views)
