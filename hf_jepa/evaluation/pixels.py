"""The baseline that needs no training: the pixels themselves as features."""

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

LARGEST_SIDE = 64
# Fixed, so that the baseline of a data set does not depend on any model's processor.
MEAN, STD = 0.4, 0.3


def pixel_features(images: Tensor) -> Tensor:
    """(batch, channels, size, size) to (batch, features)."""
    if images.shape[-1] > LARGEST_SIDE:
        images = TF.resize(images, [LARGEST_SIDE, LARGEST_SIDE])
    return (TF.to_dtype(images, torch.float32, scale=True).flatten(1) - MEAN) / STD
