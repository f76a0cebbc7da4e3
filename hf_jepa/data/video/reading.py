"""Choosing and reading the frames of a clip, in the same way for training and evaluation."""

import io
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..formats import HEADER_BYTES, UnreadableImage, format_of
from ..reading import CENTRE, ImageReader, as_unreadable
from ..settings import DataSettings
from ..table import Fetched, Item, Span
from .files import ChunkedVideo, EndedEarly, VideoFile, chunks_in
from .frames import FrameArray, Frames, FrameSequence, frames_in

CUT_TOLERANCE = 0.1
UNSEEN_SHARE = 0.25  # of a clip: a video that is longer by no more than this gets no further clip
MAX_OVERSHOOT_SECONDS = 1.0  # A span's end is often rounded up past its video's.
SHORTEST_CHUNKED_SECONDS = 1.0  # Ego4D's narrations mark moments.


Video = VideoFile | ChunkedVideo | FrameSequence | FrameArray


@dataclass(frozen=True)
class FrameSampler:
    """Picks `frames` frames: `rate` a second, every `stride`-th, `spread` over the video, or else consecutive."""

    frames: int
    rate: float | None = None
    stride: int | None = None
    spread: bool = False
    stretches: bool = False  # whether the frames are spread over a video that is shorter than a clip

    def window(self, video_rate: float) -> int:
        """The number of video frames that one clip spans."""
        return max(1, round(self.frames * self._step(video_rate)))

    def indices(self, first: int, length: int, video_rate: float, at: float) -> list[int]:
        """The frame indices of a clip within the `length` frames from `first`, placed by `at` from 0 to 1.

        Unless it `stretches`, a video that is too short is read at the same speed, and its last frame repeated.
        """
        if self.spread:
            return self._spread(first, length, at)
        window = self.window(video_rate)
        if self.stretches and length < window:
            return (first + (np.arange(self.frames) + at) * length // self.frames).astype(int).tolist()
        spare = max(0, length - window)
        start = first + (spare // 2 if at == 0.5 else min(spare, int(at * (spare + 1))))
        if self.stride and length >= window:  # The published rule spreads the frames to both ends of the window.
            offsets = np.arange(self.frames) * window // max(1, self.frames - 1)
        else:
            offsets = np.floor(np.arange(self.frames) * self._step(video_rate) + 1e-6)
        return (start + offsets.clip(max=min(window, length) - 1)).astype(int).tolist()

    def clips_to_cover(self, length: int, video_rate: float) -> int:
        """How many clips it takes to see all of `length` frames, but for a little at the ends."""
        return 1 if self.spread else max(1, math.ceil(length / self.window(video_rate) - UNSEEN_SHARE))

    def segments(self, length: int, video_rate: float, clips: int) -> list[tuple[int, int]]:
        """The first frame and length of `clips` equal parts. They overlap where a clip would not fit in one."""
        part = min(length, max(length // clips, self.window(video_rate)))
        return [(number * (length - part) // max(1, clips - 1), part) for number in range(clips)]

    def sliding(
        self, length: int, video_rate: float, step_seconds: float, seconds: float | None = None
    ) -> list[tuple[int, int]]:
        """The first frame and length of a window every `step_seconds`, and of one that reaches the end.

        A window lasts `seconds`, or else as long as a clip. One with spread frames has no length, so it lasts a step.
        """
        step = max(1.0, step_seconds * video_rate)
        window = round(step) if self.spread else self.window(video_rate)
        window = min(length, max(1, round(seconds * video_rate)) if seconds else window)
        starts = {round(number * step) for number in range(math.floor((length - window) / step) + 1)}
        return [(start, window) for start in sorted(starts | {length - window})]

    def describe(self) -> str:
        pace = f" at a stride of {self.stride}" if self.stride else f" at {self.rate:g} a second" if self.rate else ""
        return f"{self.frames} frames{' spread over the video or span' if self.spread else pace}"

    def _spread(self, first: int, length: int, at: float) -> list[int]:
        """Pick one frame from each equal part: the middle one if `at` is 0.5, or else a random one seeded by `at`."""
        edges = first + np.round(np.arange(self.frames + 1) * (length - 1) / self.frames).astype(int)
        if at == 0.5:
            return ((edges[:-1] + edges[1:]) // 2).tolist()
        return np.random.default_rng(int(at * 2**53)).integers(edges[:-1], edges[1:], endpoint=True).tolist()

    def _step(self, video_rate: float) -> float:
        return self.stride or (video_rate / self.rate if self.rate else 1)


@dataclass(frozen=True)
class ClipReader(ImageReader):
    num_frames: int = 1
    stretches: bool = False

    @property
    def sampler(self) -> FrameSampler:
        pace = self.settings.frame_rate, self.settings.frame_stride, self.settings.spread_frames
        return FrameSampler(self.num_frames, *pace, self.stretches)

    @property
    def reads_a_part(self) -> bool:
        return True

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        """Read a clip as uint8 (frames, 3, height, width). `where[0]` places it in time, from 0 to 1."""
        return self.read_clips(item, where[0])[0]

    def read_clips(self, item: Item, at: float = CENTRE[0]) -> list[Tensor]:
        """Read one clip from each of the `parts` of the video, or of the item's span."""
        with self.opened(item) as video:
            while True:
                promised = video.length
                try:
                    parts = self._parts_of(video, item)
                    return [self._clip(video, *part, at, self.short_side(len(parts))) for part in parts]
                except EndedEarly:
                    _warn_of_tail(item, video, promised)

    def parts(self, length: int, video_rate: float) -> list[tuple[int, int]]:
        """The first frame and length of each part of a video that gives a clip."""
        return [(0, length)]

    def short_side(self, clips: int) -> int:
        """The size that the frames of so many clips are shrunk to as they are decoded, or 0."""
        return self.settings.shrink_to

    def extent(self, item: Item) -> tuple[int, float]:
        """The number of frames in the item's video or span, and their rate."""
        with self.opened(item) as video:
            first, end = _frames_of(item, video)
            return end - first, video.rate

    def windows(self, item: Item, step_seconds: float, seconds: float | None = None) -> list[Item]:
        """Split a video into sliding windows, and return one item for each."""
        return self._cut(item, partial(self.sampler.sliding, step_seconds=step_seconds, seconds=seconds))

    def covering_clips(self, item: Item) -> list[Item]:
        """Split a video that is longer than a clip into as many as cover it."""
        with suppress(UnreadableImage):  # Reading it reports that.
            if (clips := self.sampler.clips_to_cover(*self.extent(item))) > 1:
                return self._cut(item, partial(self.sampler.segments, clips=clips))
        return [item]

    def _cut(self, item: Item, parts_of: Callable[[int, float], list[tuple[int, int]]]) -> list[Item]:
        with self.opened(item) as video:
            promised = video.length
            try:
                video.frames([video.length - 1], 1)
            except EndedEarly:
                _warn_of_tail(item, video, promised)
            start, end = _frames_of(item, video)
        parts = parts_of(end - start, video.rate)
        spans = [((start + first) / video.rate, (start + first + length) / video.rate) for first, length in parts]
        return [item._replace(span=span) for span in spans]

    @contextmanager
    def opened(self, item: Item) -> Iterator[Video]:
        """Open the item's video. Errors while it is open are raised as `UnreadableImage`."""
        with as_unreadable():
            stored = item.fetch()
            if isinstance(stored, str | os.PathLike) and Path(stored).is_dir():
                if chunks := chunks_in(Path(stored)):
                    yield ChunkedVideo(chunks, self.settings)
                    return
                stored = frames_in(Path(stored))
            if not isinstance(stored, bytes | str | os.PathLike):
                yield self._in_memory(stored)
                return
            with io.BytesIO(stored) if isinstance(stored, bytes) else Path(stored).open("rb") as file:
                header = file.read(HEADER_BYTES)
                if header and format_of(header) in (None, "GIF"):
                    with closing(VideoFile(file, self.settings.max_pixels)) as video:
                        yield video
                else:
                    yield FrameSequence(Frames([Fetched(stored)]), self.settings)  # a still image

    def _in_memory(self, stored: Any) -> Video:
        if getattr(stored, "ndim", 0) == 4:
            pixels = stored.numpy(force=True) if isinstance(stored, Tensor) else stored
            pixels = pixels if pixels.shape[-1] in (1, 3) else np.moveaxis(pixels, 1, -1)
            if pixels.shape[-1] not in (1, 3) or not pixels.size:
                raise UnreadableImage(f"an array of shape {tuple(stored.shape)} is not (frames, height, width, 3)")
            if pixels.dtype == np.uint8 and not self.settings.intensity_window:
                return FrameArray(pixels, self.settings.folder_frame_rate)
            stored = list(pixels)
        if not isinstance(stored, Frames):
            stored = Frames([Fetched(frame) for frame in (stored if isinstance(stored, list | tuple) else [stored])])
        return FrameSequence(stored, self.settings)

    def _parts_of(self, video: Video, item: Item) -> list[tuple[int, int]]:
        first, end = _frames_of(item, video)
        return [(first + start, length) for start, length in self.parts(end - first, video.rate)]

    def _clip(self, video: Video, first: int, length: int, at: float, short_side: int) -> Tensor:
        frames = video.frames(self.sampler.indices(first, length, video.rate, at), short_side)
        return torch.from_numpy(np.asarray(frames)).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)


def reader_for(
    settings: DataSettings, image_size: int = 0, num_frames: int = 1, stretches: bool = False
) -> ImageReader:
    """Make the reader for the data: a `ClipReader` for videos, or else an `ImageReader`."""
    if settings.is_video:
        return ClipReader(settings, image_size, num_frames, stretches)
    return ImageReader(settings, image_size)


def middle_frame(video: Video) -> np.ndarray:
    """The video's middle frame. It is more typical than the first, which is often black."""
    try:
        return video.frames([video.length // 2])[0]
    except EndedEarly:
        return video.frames([0])[0]


def is_cut_to(span: Span, seconds: float) -> bool:
    """Whether a video of `seconds` is the span itself, cut from a longer one: it has its length, and cannot hold it."""
    start, end = span
    return end > seconds + MAX_OVERSHOOT_SECONDS and abs(end - start - seconds) <= CUT_TOLERANCE * seconds


def _frames_of(item: Item, video: Video) -> tuple[int, int]:
    """The first frame of the item's span, and the one after its last."""
    seconds = video.length / video.rate
    if item.span is None or is_cut_to(item.span, seconds):
        return 0, video.length
    start, end = item.span
    if not 0 <= start <= end:
        raise UnreadableImage("a span must start at 0 or later, and not end before it starts")
    if start >= seconds or seconds + MAX_OVERSHOOT_SECONDS < end < math.inf:
        raise UnreadableImage(f"the video ends at {seconds:.2f} s, before this span does (see --data.spans)")
    if isinstance(video, ChunkedVideo):
        end = max(end, start + SHORTEST_CHUNKED_SECONDS)
    first = min(round(start * video.rate), video.length - 1)
    return first, max(first + 1, round(min(end, seconds) * video.rate))


def _warn_of_tail(item: Item, video: Video, promised: int) -> None:
    if promised - video.length > 1:  # One frame is rounding.
        warnings.warn(
            f"{item.id} is damaged or cut off: only its first {video.length / video.rate:.2f} s of "
            f"{promised / video.rate:.2f} s are used.",
            stacklevel=1,
        )
