"""Cutting videos into sliding windows, each of which a command then treats as a sample."""

import math
import statistics
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from ..common.errors import UsageError
from ..data.formats import UnreadableImage
from ..data.reading import as_unreadable
from ..data.settings import FOR_VIDEOS, DataSettings
from ..data.sources.source import Split
from ..data.streams import Stream
from ..data.table import Fetched, Item, SampleTable
from ..data.video.reading import ClipReader
from ..evaluation.features.stored_samples import are_stored

CLIPS_MEASURED = 64


def check_window_step(step_seconds: float | None, settings: DataSettings, clips: int | None = None) -> None:
    """Call this once the data is open."""
    if step_seconds is None:
        return
    if not settings.is_video:
        raise UsageError(f"window_step {FOR_VIDEOS}")
    if not 0 < step_seconds < math.inf:
        raise UsageError("window_step needs a time above 0.")
    if clips not in (None, 1):
        raise UsageError("window_step gives each window a row of its own. Leave clips out.")


def in_windows(
    splits: dict[str, Split], reader: ClipReader, step_seconds: float, seconds: float | None
) -> dict[str, Split]:
    """The windows start every `step_seconds`. They last `seconds`, or else as long as a clip of `reader`."""
    return {name: Stream([partial(_windows, split, reader, step_seconds, seconds)]) for name, split in splits.items()}


def _windows(split: Split, reader: ClipReader, step_seconds: float, seconds: float | None) -> Iterator[Item]:
    for item in split.items():
        try:
            with as_unreadable():
                item = item._replace(fetch=Fetched(item.fetch()))  # once, in case it is a download
            yield from reader.windows(item, step_seconds, seconds)
        except UnreadableImage as error:
            yield item._replace(fetch=Fetched(error))


def usual_seconds(videos: SampleTable, settings: DataSettings) -> float:
    """The median length of some of the videos or spans, or 0 if none can be read."""
    if are_stored(videos):
        spans = [span[1] - span[0] for span in videos.columns["span"] if span and span[1] < math.inf]
        return round(statistics.median_low(spans or [0.0]), 3)
    reader, lengths = ClipReader(settings), []
    for row in range(0, len(videos), 1 + len(videos) // CLIPS_MEASURED):
        with suppress(UnreadableImage):  # Encoding it reports that.
            frames, rate = reader.extent(videos.item(row))
            lengths.append(frames / rate)
    return round(statistics.median_low(lengths or [0.0]), 3)
