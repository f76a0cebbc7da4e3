"""Which frames of a video make a clip."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class FrameSampler:
    """Picks `frames` frames: `rate` a second, every `stride`-th, `spread` over the video, or else consecutive."""

    frames: int
    rate: float | None = None
    stride: int | None = None
    spread: bool = False

    def window(self, video_rate: float) -> int:
        """The number of video frames that one clip spans."""
        return max(1, round(self.frames * self._step(video_rate)))

    def indices(self, first: int, length: int, video_rate: float, at: float) -> list[int]:
        """The frame indices of a clip within the `length` frames from `first`, placed by `at` from 0 to 1.

        A video that is too short is read at the same speed, and its last frame repeated.
        """
        if self.spread:
            return self._spread(first, length, at)
        window = self.window(video_rate)
        spare = max(0, length - window)
        start = first + (spare // 2 if at == 0.5 else min(spare, int(at * (spare + 1))))
        if self.stride and length >= window:  # The published rule spreads the frames to both ends of the window.
            offsets = np.arange(self.frames) * window // max(1, self.frames - 1)
        else:
            offsets = np.floor(np.arange(self.frames) * self._step(video_rate) + 1e-6)
        return (start + offsets.clip(max=min(window, length) - 1)).astype(int).tolist()

    def segments(self, length: int, video_rate: float, clips: int) -> list[tuple[int, int]]:
        """The first frame and length of `clips` equal parts. They overlap where a clip would not fit in one."""
        part = min(length, max(length // clips, self.window(video_rate)))
        return [(number * (length - part) // max(1, clips - 1), part) for number in range(clips)]

    def sliding(self, length: int, video_rate: float, step_seconds: float) -> list[tuple[int, int]]:
        """The first frame and length of a window every `step_seconds`, and of one that reaches the end."""
        step = max(1.0, step_seconds * video_rate)
        # A clip with spread frames has no length of its own.
        window = min(length, round(step) if self.spread else self.window(video_rate))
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
