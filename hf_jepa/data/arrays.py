"""Arrays as images: which of them are one, where their channels lie, and what their values mean."""

import math
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from .formats import UnreadableImage, check_pixels

# Programs fill gaps with these, and often record nowhere that they did.
USUAL_MARKERS = (-999, -9999, -99_999, -999_999, -(2**15) + 1, -(2**15), -(2**31) + 1, -(2**31))
# From here on lie only the limits of the float types and other markers, which no arithmetic in float32 survives.
HUGE = np.float64(1e36)
BYTE_TO_WORD = 257  # 255 * 257 = 65535
OVERSHOOT = 0.1  # Resizing takes values a little past 0 and 1, and a few of them further.
LARGEST_STRAY_SHARE = 0.05
WILD_DEVIATIONS = 100  # Values that lie this many standard deviations from the mean are on another scale.
LARGEST_NORMALISED = 10
CHECKED_A_SIDE = 64  # pixels
UNNORMALISED = "Pass the images without Normalize or an image processor, because hf_jepa normalises them itself"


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


class OtherScale(UnreadableImage):
    """An image's values are not on the scale that the model takes."""


def has_own_range(dtype: np.dtype) -> bool:
    """Whether a type says which value is white. Floats and long integers do not."""
    return dtype.kind in "bui" and dtype.itemsize <= 2


def needs_high_precision(pixels: np.ndarray) -> bool:
    """Whether 8 bits would lose information. False for an 8-bit picture that was merely saved in 16 bits."""
    if pixels.dtype.kind == "u" and pixels.itemsize == 2:
        return bool((pixels % BYTE_TO_WORD).any())
    return pixels.dtype not in (np.uint8, np.bool_)


def scaled(pixels: np.ndarray, window: tuple[float, float] | None) -> np.ndarray:
    """Convert to float32, with `window` or else the type's own range as 0 to 1. Missing values become 0."""
    values = np.ma.filled(pixels, 0).astype(np.float32)
    if window:
        values = ((values - window[0]) / (window[1] - window[0])).clip(0, 1)
    elif pixels.dtype.kind in "ui" and has_own_range(pixels.dtype):
        values /= np.iinfo(pixels.dtype).max
    if np.ma.is_masked(pixels):
        values[np.ma.getmask(pixels)] = 0
    return np.nan_to_num(values, copy=False, nan=0, posinf=0, neginf=0)


def check_from_0_to_1(values: np.ndarray) -> None:
    """Refuse values that would be lost when they are clipped to 0 and 1."""
    low, high = values.min(), values.max()
    if low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
        return
    if low < -1 or high > 2 or np.mean(abs(values - 0.5) > 0.5 + OVERSHOOT) > LARGEST_STRAY_SHARE:
        raise OtherScale(
            f"its values run from {low:.3g} to {high:.3g}, and must lie from 0 to 1 unless the model is trained with "
            f"data.intensity_window. {_remedy(low, high)}"
        )


def check_like_training(pixels: np.ndarray, mean: Sequence[float], std: Sequence[float], is_tensor: bool) -> None:
    """Refuse stored `pixels` that cannot be on the scale of training data with this mean and standard deviation.

    `is_tensor` says that they were handed over in memory, where a transform may have normalised them.
    """
    training = f"the model was trained on values of about {np.mean(mean):.3g} +/- {np.mean(std):.3g}"
    is_0_to_1, is_unscaled = fits_0_to_1(mean, std), set(std) == {1}
    if pixels.dtype == np.uint8 and not is_0_to_1 and not is_unscaled:
        raise OtherScale(f"8-bit values are read as 0 to 1, but {training}. Give floats on that scale")
    if has_own_range(pixels.dtype) or is_unscaled:
        return
    rows, columns = (max(1, side // CHECKED_A_SIDE) for side in pixels.shape[:2])
    values = scaled(pixels[::rows, ::columns], None)
    # Missing values have become 0, which may be far from the mean.
    deviations = np.where(values == 0, 0, (values - np.array(mean)) / np.array(std))
    is_transformed = is_tensor and (looks_normalised(values, mean, std) or _looks_divided(values, mean, std))
    if is_transformed or np.sqrt(np.mean(deviations**2)) > WILD_DEVIATIONS:
        low, high = values.min(), values.max()
        remedy = _remedy(low, high) if is_0_to_1 else "Scale them as the training images were"
        raise OtherScale(f"its values run from {low:.3g} to {high:.3g}, but {training}. {remedy}")


def fits_0_to_1(mean: Sequence[float], std: Sequence[float]) -> bool:
    """Whether values from 0 to 1 can have this mean and standard deviation, in any channel."""
    return any(spread**2 <= 1.01 * centre * (1 - centre) for centre, spread in zip(mean, std, strict=True))


def looks_normalised(values: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> bool:
    """Whether many `values` (..., channels) are negative and far out, where the mean and deviation suit 0 to 1."""
    margin, reach = 2 * OVERSHOOT, 2 * np.array(std)
    is_far_out = (values < np.minimum(0, mean - reach) - margin) | (values > np.maximum(1, mean + reach) + margin)
    shares = np.mean(values < -margin), np.mean(is_far_out)
    return fits_0_to_1(mean, std) and bool(min(shares) > LARGEST_STRAY_SHARE)


def _looks_divided(values: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> bool:
    """Whether `values` are small fractions, where the mean and deviation are those of pictures from 0 to 255."""
    is_0_to_255 = min(mean) > 255 * OVERSHOOT and fits_0_to_1([m / 255 for m in mean], [s / 255 for s in std])
    return is_0_to_255 and bool(abs(values).max() < LARGEST_NORMALISED / 2 and (values % 1).any())


def _remedy(low: float, high: float) -> str:
    if -LARGEST_NORMALISED < low < -OVERSHOOT and high < LARGEST_NORMALISED:
        return f"They look normalised already. {UNNORMALISED}"
    if low > -255 * OVERSHOOT and high < 255 * (1 + OVERSHOOT):
        return "If 255 is white, divide them by 255 or convert them to uint8"
    return "Scale them to that range"
