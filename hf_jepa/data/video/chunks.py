"""A long video that is stored as a folder of numbered files: 0000.mp4, 0001.mp4 and so on."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np

from ..formats import HEADER_BYTES, UnreadableImage, has_video_suffix, video_format_of
from ..settings import DataSettings
from .files import EndedEarly, VideoFile


def chunks_in(folder: Path) -> dict[int, Path]:
    return {int(path.stem): path for path in folder.iterdir() if path.stem.isdecimal() and has_video_suffix(path.name)}


class ChunkedVideo:
    """A folder of chunks, with the interface of a `VideoFile`. Chunk `k` starts at `k * data.chunk_seconds`."""

    def __init__(self, chunks: dict[int, Path], settings: DataSettings) -> None:
        self.chunks, self.settings = chunks, settings
        with self._opened(max(chunks)) as last:
            self.rate = last.rate
            self.length = self._first_frame(max(chunks)) + last.length

    def frames(self, indices: Sequence[int], short_side: int | None = None) -> list[np.ndarray]:
        pictures = []
        for number, own in groupby(indices, self._chunk_of):
            wanted = [index - self._first_frame(number) for index in own]
            with self._opened(number) as chunk:
                self._check_length(number, chunk)
                try:
                    pictures += chunk.frames([min(index, chunk.length - 1) for index in wanted], short_side)
                except EndedEarly:
                    raise UnreadableImage(f"its chunk {self.chunks[number].name} is cut off") from None
        return pictures

    def _first_frame(self, number: int) -> int:
        return round(number * self.settings.chunk_seconds * self.rate)

    def _chunk_of(self, index: int) -> int:
        number = min(int((index + 1) / self.rate / self.settings.chunk_seconds), max(self.chunks))
        return number - (self._first_frame(number) > index)

    def _check_length(self, number: int, chunk: VideoFile) -> None:
        """Refuse a chunk of the wrong length, which would silently pair captions with the wrong frames."""
        seconds, stated = chunk.length / chunk.rate, self.settings.chunk_seconds
        if seconds > 1.1 * stated or (seconds < 0.9 * stated and number != max(self.chunks)):
            name = self.chunks[number].name
            raise UnreadableImage(f"its chunk {name} lasts {seconds:.1f} s, and data.chunk_seconds is {stated:g}")

    @contextmanager
    def _opened(self, number: int) -> Iterator[VideoFile]:
        if number not in self.chunks:
            raise UnreadableImage(f"its chunk {number:04} is missing")
        with self.chunks[number].open("rb") as file:
            if not (kind := video_format_of(file.read(HEADER_BYTES))):
                raise UnreadableImage(f"its chunk {self.chunks[number].name} is no video")
            with closing(VideoFile(file, kind, self.settings.max_pixels)) as video:
                yield video
