"""Arrays as images: which of them are one, which axis holds the channels, and which values stand for no data."""

import math
from typing import IO, Any

import numpy as np

from .formats import UnreadableImage, check_pixels

# Programs fill gaps with these, and often record nowhere that they did.
USUAL_MARKERS = (-999, -9999, -99_999, -999_999, -(2**15) + 1, -(2**15), -(2**31) + 1, -(2**31))
# From here on lie only the limits of the float types and other markers, which no arithmetic in float32 survives.
HUGE = np.float64(1e36)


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


def where_equal(pixels: np.ndarray, marker: float) -> np.ndarray:
    """Where `pixels` hold `marker`, rounded as their type would store it."""
    with np.errstate(over="ignore"):
        return pixels == (pixels.dtype.type(marker) if pixels.dtype.kind == "f" else marker)


def masked(pixels: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """`pixels` as a masked array if any are `missing`. Unlike NaN, a mask leaves whole numbers their type."""
    return np.ma.masked_array(pixels, np.broadcast_to(missing, pixels.shape).copy()) if missing.any() else pixels


def with_markers_masked(pixels: np.ndarray) -> np.ndarray:
    """Mask the huge values, and a usual marker that lies far below all other values."""
    if pixels.dtype.kind not in "if" or not pixels.size:
        return pixels
    values = np.ma.getdata(pixels)
    lowest, highest = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)  # These skip NaN.
    if not (float(lowest) <= max(USUAL_MARKERS) or highest >= HUGE):
        return pixels
    missing = np.ma.getmaskarray(pixels) | ~(np.abs(values) < HUGE)
    marker = float(values[~missing].min(initial=0))
    if marker in USUAL_MARKERS and not (~missing & (marker < values) & (values < marker / 2)).any():
        missing |= values == marker
    return masked(values, missing)
