"""Decoding a stored image to upright pixels, with their values and dtype unchanged. Every command goes through here."""

import io
import os
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image

from .arrays import channels_last, read_npy, with_markers_masked
from .formats import HEADER_BYTES, UNKNOWN_FORMAT, UnreadableImage, format_of, has_video_suffix
from .pictures import from_pillow, read_picture
from .tiffs import read_tiff


def decode(stored: Any, max_pixels: int, channels: int | None = None, least_side: int = 0) -> np.ndarray:
    """Decode a path, bytes, a PIL image, an array or a tensor to an array (height, width, channels).

    It is a masked array if some values stand for "no data".
    `channels`, where it is known, settles which axis of an array holds them, and whether a fourth is alpha.
    A JPEG file may come at a half, a quarter or an eighth of its size, if that leaves `least_side` pixels a side.
    """
    if isinstance(stored, torch.Tensor):
        array = (stored.float() if stored.dtype == torch.bfloat16 else stored).numpy(force=True)  # NumPy lacks it.
        pixels = np.moveaxis(array, 0, -1) if array.ndim == 3 else channels_last(array, channels)
    elif isinstance(stored, np.ndarray):
        pixels = channels_last(stored, channels)
    elif isinstance(stored, Image.Image):
        pixels = from_pillow(stored, max_pixels)
    elif is_file(stored):
        with open_file(stored) as file:
            pixels = _decode_file(file, max_pixels, channels, least_side)
    else:
        raise UnreadableImage("no image" if stored is None else f"a {type(stored).__name__} is not an image")
    return with_markers_masked(pixels)


def is_file(stored: Any) -> bool:
    """Whether a stored image is a file's path or contents, and not pixels in memory."""
    return isinstance(stored, bytes | str | os.PathLike)


def open_file(stored: bytes | str | os.PathLike) -> IO[bytes]:
    return io.BytesIO(stored) if isinstance(stored, bytes) else Path(stored).open("rb")


def _decode_file(file: IO[bytes], max_pixels: int, channels: int | None, least_side: int) -> np.ndarray:
    header = file.read(HEADER_BYTES)
    kind = format_of(header)
    if kind is None and header and has_video_suffix(str(getattr(file, "name", ""))):
        raise UnreadableImage("a video, where images are being read")
    if kind is None:
        raise UnreadableImage(UNKNOWN_FORMAT if header else "an empty file")
    if kind == "NPY":
        return read_npy(file, max_pixels, channels)
    if kind == "TIFF":
        return read_tiff(file, max_pixels, channels)
    return read_picture(file, kind, max_pixels, least_side)
