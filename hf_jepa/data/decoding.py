"""From a stored image to a tensor."""

import io
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"})


def decode(stored: Any) -> Tensor:
    """A path, bytes or a grey array as upright RGB: uint8 of shape (3, height, width)."""
    if isinstance(stored, np.ndarray):
        return torch.from_numpy(stored).expand(3, -1, -1)
    with Image.open(io.BytesIO(stored) if isinstance(stored, bytes) else stored) as image:
        return torch.from_numpy(np.array(ImageOps.exif_transpose(image).convert("RGB"))).permute(2, 0, 1)
