"""Image sizes and pixel statistics, estimated from a few images in order to check them and choose "auto" settings."""

import statistics
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from ..common.rng import Purpose, generator
from .arrays import needs_high_precision
from .formats import UnreadableFiles, UnreadableImage
from .input_checks import Glimpse, check_inputs
from .reading import ImageReader
from .settings import DataSettings
from .table import SampleTable
from .video.reading import ClipReader, is_cut_to, middle_frame, reader_for

MAX_IMAGES = 256
MIN_IMAGES = 16
MAX_PIXELS = 50_000_000  # bounds the time that large photographs take
PIXELS_A_SIDE = 32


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
    glimpses = []
    for name, pixels in thumbnails.items():
        try:
            values = reader.to_tensor(pixels).flatten(1).double() / (1 if settings.high_precision else 255)
            glimpses.append(Glimpse(items[name], pixels, values.T.numpy()))
        except UnreadableImage as error:
            unreadable.reasons[name] = str(error)
    if not glimpses:
        raise unreadable.error(f"None of the {len(unreadable.reasons):,} {settings.noun} tried can be read")
    unreadable.check(len(images))
    check_inputs(glimpses, settings, is_all_data=len(glimpses) == size)

    std, mean = torch.std_mean(torch.cat([torch.from_numpy(each.values.T) for each in glimpses], dim=1), dim=1)
    std = torch.where(std > 1e-6 * mean.abs() + 1e-30, std, 1.0)  # a constant channel
    seconds, rate = map(statistics.median_low, zip(*timings or [(0.0, 0.0)], strict=True))
    side, share = statistics.median_low(sides), _contrast_share(glimpses)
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


def _contrast_share(glimpses: list[Glimpse]) -> float:
    values = np.stack([glimpse.values for glimpse in glimpses])  # (images, pixels, channels)
    total = values.var(axis=(0, 1)).sum()
    return float(values.var(axis=1).mean(axis=0).sum() / total) if total else 1.0


def _rounded(values: torch.Tensor) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]
