"""Arrays as images: which of them are one, which axis holds the channels, and reading them from `.npy` files."""

import math
from typing import IO, Any

import numpy as np

from .formats import UnreadableImage, check_pixels


def read_npy(file: IO[bytes], max_pixels: int, channels: int | None) -> np.ndarray:
    check_array(*npy_shape_and_dtype(file), max_pixels)
    file.seek(0)
    return channels_last(np.lib.format.read_array(file, allow_pickle=False), channels)


def npy_shape_and_dtype(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    file.seek(0)
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape, dtype


def check_array(shape: tuple[int, ...], dtype: Any, max_pixels: int) -> None:
    if len(shape) not in (2, 3) or 0 in shape or np.dtype(dtype).kind not in "biuf":
        raise UnreadableImage(f"an array of shape {shape} and type {dtype} is not an image")
    check_pixels(math.prod(shape) * (3 if len(shape) == 2 or min(shape) == 1 else 1), max_pixels)


def channels_last(array: np.ndarray, channels: int | None) -> np.ndarray:
    """Move the channel axis last. It is the end axis of length `channels`, else the odd one out, else the shorter."""
    if array.ndim == 2:
        return array[..., None]
    if array.ndim != 3:
        raise UnreadableImage(f"an array of shape {array.shape} is not an image")
    first, middle, last = array.shape
    if (first == channels) != (last == channels):
        at_the_front = first == channels
    elif (first == middle) != (middle == last):
        at_the_front = middle == last
    else:
        at_the_front = first < last
    return np.moveaxis(array, 0, -1) if at_the_front else array
