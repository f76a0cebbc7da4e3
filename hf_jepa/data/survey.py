"""Inspecting a few samples, to choose "auto" settings, and so that bad input is not taken for bad training later."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from ..common.console import say
from ..common.errors import UsageError
from .arrays import (
    LARGEST_NORMALISED,
    OVERSHOOT,
    UNNORMALISED,
    WILD_DEVIATIONS,
    has_own_range,
    looks_normalised,
    needs_high_precision,
)
from .formats import UnreadableFiles, UnreadableImage
from .reading import ImageReader
from .rng import Purpose, generator
from .settings import FROM_PYTHON, DataSettings
from .table import Item, SampleTable
from .video.reading import ClipReader, is_cut_to, middle_frame, reader_for

MAX_IMAGES = 256
MIN_IMAGES = 16
MAX_PIXELS = 50_000_000  # bounds the time that large photographs take
PIXELS_A_SIDE = 32
FRAMES_COMPARED = 8
MARKER_DISTANCE = 1000  # times the range of all other values
LEAST_LEVELS = 16  # Fewer values may be a mask's, whose gaps mean nothing.
SUSPECT_RATIO, WILD_RATIO = 100, 100_000  # between the sizes of two images' values
WINDOW = "--data.intensity_window LOW HIGH"


class PixelSample(NamedTuple):
    """A few pixels of one sample."""

    item: Item
    stored: np.ndarray  # (rows, columns, channels), in the file's own values
    values: np.ndarray  # (pixels, channels), as they are before normalisation


@dataclass(frozen=True)
class Survey:
    images: int | None  # unknown for a stream
    short_side: int  # the median
    mean: list[float]
    std: list[float]
    seconds: float = 0.0  # the median length of videos
    frame_rate: float = 0.0  # the median frame rate of videos
    num_available: int | None = None  # images that could be sampled; for a stream, only its first ones
    contrast_share: float = 1.0  # of the pixels' variance: that within images, and not between their mean colours


def survey(images: SampleTable, size: int | None, settings: DataSettings, unreadable: UnreadableFiles) -> Survey:
    """Estimate statistics from a sample of `images`, and choose `data.num_channels` and `data.high_precision`.

    Data from which nothing could be learned is refused.
    """
    reader = reader_for(settings)
    timings, items = [], {}
    sides, thumbnails, seen = [], {}, 0
    for index in generator(0, Purpose.SUBSET).choice(len(images), min(len(images), MAX_IMAGES), replace=False):
        item = images.item(int(index))
        try:
            if isinstance(reader, ClipReader):
                with reader.opened(item) as video:
                    pixels = middle_frame(video)
                length = video.length / video.rate
                start, end = item.span if item.span and not is_cut_to(item.span, length) else (0, length)
                timings.append((max(min(end, length) - start, 1 / video.rate), video.rate))
            else:
                pixels = reader.stored_pixels(item)
        except UnreadableImage as error:
            unreadable.reasons[item.name] = str(error)
            continue
        sides.append(min(pixels.shape[:2]))
        # Picking pixels keeps their variance, which averaging them would not.
        rows, columns = (
            ((np.arange(PIXELS_A_SIDE) + 0.5) * side / PIXELS_A_SIDE).astype(int) for side in pixels.shape[:2]
        )
        thumbnails[item.name], items[item.name] = pixels[np.ix_(rows, columns)], item
        seen += pixels.shape[0] * pixels.shape[1]
        if seen > MAX_PIXELS and len(sides) >= MIN_IMAGES:
            break

    if thumbnails:
        settings.fill(
            num_channels=statistics.mode(
                3 if pixels.shape[-1] == 1 else pixels.shape[-1] for pixels in thumbnails.values()
            )
        )
        deep = any(map(needs_high_precision, thumbnails.values()))
        settings.fill(high_precision=deep or settings.num_channels != 3 or settings.intensity_window is not None)
    pixel_samples = []
    for name, pixels in thumbnails.items():
        try:
            values = reader.to_tensor(pixels).flatten(1).double() / (1 if settings.high_precision else 255)
            pixel_samples.append(PixelSample(items[name], pixels, values.T.numpy()))
        except UnreadableImage as error:
            unreadable.reasons[name] = str(error)
    if not pixel_samples:
        raise unreadable.error(f"None of the {len(unreadable.reasons):,} {settings.noun} tried can be read")
    unreadable.check(len(images))
    check_inputs(pixel_samples, settings, is_all_data=len(pixel_samples) == size)

    std, mean = torch.std_mean(torch.cat([torch.from_numpy(each.values.T) for each in pixel_samples], dim=1), dim=1)
    std = torch.where(std > 1e-6 * mean.abs() + 1e-30, std, 1.0)  # a constant channel
    seconds, rate = map(statistics.median_low, zip(*timings or [(0.0, 0.0)], strict=True))
    side, share = statistics.median_low(sides), _contrast_share(pixel_samples)
    return Survey(size, side, _rounded(mean), _rounded(std), seconds, rate, len(images), share)


def peek_at_channels(images: SampleTable, settings: DataSettings) -> tuple[int, bool]:
    """How many channels an RGB model would find in most images, and whether they hold more than 8 bits."""
    reader = ImageReader(
        settings if settings.is_set("num_channels") else settings.model_copy(update={"num_channels": 3})
    )
    found = []
    for index in generator(0, Purpose.SUBSET).choice(len(images), min(len(images), MIN_IMAGES), replace=False):
        with suppress(UnreadableImage):  # The survey reports it.
            pixels = reader.stored_pixels(images.item(int(index)), PIXELS_A_SIDE)
            found.append((3 if pixels.shape[-1] == 1 else pixels.shape[-1], needs_high_precision(pixels)))
    return statistics.mode(found or [(3, False)])


def _contrast_share(pixel_samples: list[PixelSample]) -> float:
    values = np.stack([pixel_sample.values for pixel_sample in pixel_samples])  # (images, pixels, channels)
    total = values.var(axis=(0, 1)).sum()
    return float(values.var(axis=1).mean(axis=0).sum() / total) if total else 1.0


def _rounded(values: torch.Tensor) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]


def check_inputs(pixel_samples: Sequence[PixelSample], settings: DataSettings, is_all_data: bool) -> None:
    """Refuse data that is all alike or wildly scaled, and warn of data that may be."""
    _check_variety(pixel_samples, settings, is_all_data)
    values = np.concatenate([pixel_sample.values for pixel_sample in pixel_samples])
    has_floats = not settings.intensity_window and not all(has_own_range(each.stored.dtype) for each in pixel_samples)
    if has_floats:
        for channel in values.T:  # Each is normalised by itself, so a constant band is no marker.
            _check_for_marker(pixel_samples, channel)
        _check_one_scale(pixel_samples)
    may_be_normalised = has_floats and settings.train == [FROM_PYTHON] and abs(values).max() < LARGEST_NORMALISED
    if settings.is_set("image_mean") or settings.is_set("image_std"):
        _check_normalisation(values, settings, may_be_normalised)
    elif may_be_normalised and values.min() < -2 * OVERSHOOT:
        say(
            f"Warning: the values run from {values.min():.3g} to {values.max():.3g}, as if they were normalised. The "
            f"model will take only such tensors, and no picture files. {UNNORMALISED}."
        )


def _check_variety(pixel_samples: Sequence[PixelSample], settings: DataSettings, is_all_data: bool) -> None:
    first, *others = pixel_samples
    if not others or not all(np.array_equal(first.values, other.values) for other in others):
        return
    if (shared := _shared_pixels([pixel_sample.item for pixel_sample in pixel_samples], settings)) is None:
        return
    subject = (
        f"{'All' if is_all_data else 'The'} {len(pixel_samples):,} {settings.noun}{'' if is_all_data else ' tried'}"
    )
    if (shared == shared[..., :1, :1]).all():
        raise UsageError(
            f"{subject} are alike and blank, so nothing can be learned. {_why_blank(pixel_samples, settings)}"
        )
    message = f"{subject} are alike, pixel for pixel, so nothing can be learned. Check what made or listed them."
    if is_all_data:
        raise UsageError(message)
    say(f"Warning: {message}")


def _shared_pixels(items: Sequence[Item], settings: DataSettings) -> torch.Tensor | None:
    """The pixels that all `items` decode to, or None if they differ in a part that the pixel samples missed."""
    whole = {"native_crop": False, "frame_rate": None, "frame_stride": None, "spread_frames": settings.is_video}
    settings = settings.model_copy(update=whole)
    reader = ClipReader(settings, num_frames=FRAMES_COMPARED) if settings.is_video else ImageReader(settings)
    try:
        first = reader.read(items[0])
        colour = first[..., :1, :1]
        is_blank = (first == colour).all()  # Blank images are alike whatever their sizes.
        images = map(reader.read, items[1:])
        return first if all((each == colour).all() if is_blank else each.equal(first) for each in images) else None
    except UnreadableImage:  # Training counts and reports it.
        return None


def _why_blank(pixel_samples: Sequence[PixelSample], settings: DataSettings) -> str:
    stored = np.concatenate([np.ma.masked_invalid(pixel_sample.stored).compressed() for pixel_sample in pixel_samples])
    if not stored.size:
        return "Every value is NaN, or stands for no data."
    low, high = float(stored.min()), float(stored.max())
    if window := settings.intensity_window:
        return f"Their values run from {low:g} to {high:g}, and data.intensity_window is {window[0]:g} {window[1]:g}."
    if low < high and not settings.high_precision and any(each.stored.dtype != np.uint8 for each in pixel_samples):
        return f"Their values, from {low:g} to {high:g}, are lost in 8 bits. Pass {WINDOW}."
    return "Check what made them. Transparency is ignored, so a drawing that is only in the alpha channel is blank."


def _check_for_marker(pixel_samples: Sequence[PixelSample], values: np.ndarray) -> None:
    """Refuse one value that is so far from all others that it would decide the mean and deviation alone."""
    levels = np.unique(values[values != 0])  # Missing values have become 0.
    if len(levels) < LEAST_LEVELS:
        return
    for marker, rest in ((levels[0], levels[1:]), (levels[-1], levels[:-1])):
        if levels[-1] - levels[0] > MARKER_DISTANCE * (rest[-1] - rest[0]):
            name = next(
                pixel_sample.item.name for pixel_sample in pixel_samples if (pixel_sample.values == marker).any()
            )
            raise UsageError(
                f"The values are wildly scaled: {name} holds {marker:g}, and all other values lie from {rest[0]:.3g} "
                f"to {rest[-1]:.3g}. If it stands for no data, make it NaN or a TIFF's no-data value, or pass {WINDOW}."
            )


def _check_one_scale(pixel_samples: Sequence[PixelSample]) -> None:
    """Compare the size of the images' values. One mean and deviation must serve them all."""
    peaks = sorted((peak, each.item.name) for each in pixel_samples if (peak := abs(each.values).max()))
    if not peaks or peaks[-1][0] <= SUSPECT_RATIO * peaks[0][0]:
        return
    is_wild = peaks[-1][0] > WILD_RATIO * peaks[(len(peaks) - 1) // 2][0]
    (small, dim), (large, bright) = peaks[0], peaks[-1]
    message = (
        f"values reach {large:.3g} in {bright}, and only {small:.3g} in {dim}, which will look blank beside it. "
        f"Save all images on one scale, or pass {WINDOW}."
    )
    if is_wild:
        raise UsageError(f"The images are wildly scaled: {message}")
    say(f"Warning: the images may be on different scales: {message}")


def _check_normalisation(values: np.ndarray, settings: DataSettings, may_be_normalised: bool) -> None:
    """Compare the values with a mean and deviation that were not measured on them: the user's, or a parent's."""
    channels = values.shape[1]
    mean = settings.image_mean if settings.is_set("image_mean") else values.mean(axis=0).tolist()
    std = settings.image_std if settings.is_set("image_std") else [each or 1 for each in values.std(axis=0).tolist()]
    if not {len(mean), len(std)} <= {1, channels}:
        return  # The plan refuses that.
    mean, std = (numbers * (channels // len(numbers)) for numbers in (mean, std))
    normalised, low, high = (values - mean) / std, values.min(), values.max()
    mismatch = (
        f"values run from {low:.3g} to {high:.3g}, but data.image_mean and data.image_std, as given or as the parent "
        f"has them, are about {np.mean(mean):.3g} and {np.mean(std):.3g}."
    )
    remedy = (
        f"Pass {WINDOW} in stored values, or --data.image_mean {values.mean():.3g} --data.image_std {values.std():.3g}."
    )
    if may_be_normalised and looks_normalised(values, mean, std):
        raise UsageError(f"The data set looks normalised already: its {mismatch} {UNNORMALISED}.")
    if low >= 0 and high <= 1 and min(mean) > 1 and min(std) > 1:
        raise UsageError(f"The images would all look alike: their {mismatch} Give both for values from 0 to 1.")
    if np.sqrt(np.mean(normalised**2)) > WILD_DEVIATIONS:
        raise UsageError(f"The images are wildly scaled: their {mismatch} {remedy}")
    if 0 < normalised.std(axis=0).max() < 1 / WILD_DEVIATIONS:
        say(f"Warning: the images will look almost alike: their {mismatch} {remedy}")
