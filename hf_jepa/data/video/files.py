"""Frames from a video file, through PyAV, or from a folder of its numbered chunks: 0000.mp4, 0001.mp4 and so on."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import IO, Any

import numpy as np

from ...common.errors import UsageError
from ..formats import UNKNOWN_FORMAT, UnreadableImage, check_pixels, has_video_suffix
from ..metadata import orientation_of_matrix, upright
from ..reading import as_unreadable
from ..settings import DataSettings

USUAL_RATE = 25.0  # for a file that states none
# Many fast seeks land after the frame that was asked for. The last resort is the start of the file.
SECONDS_EARLIER = (0, 1, 10, math.inf)
SEEK_OVER_SECONDS = 10
MAX_BAD_PACKETS = 1000  # in a row
# Other containers state no duration, or a guess from their bit rate.
WITH_DURATION = ("mov", "avi", "matroska", "mpegts", "gif")
TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would draw these files as a terminal does.


class EndedEarly(Exception):
    """The file holds fewer frames than its header promised. `length` has been corrected."""


class VideoFile:
    """An open video. Frame `i` is the picture shown at `(i + 0.5) / rate` seconds, even if the frame rate varies."""

    def __init__(self, file: IO[bytes], max_pixels: int) -> None:
        try:
            import av
        except ImportError as error:
            raise UsageError("Video files need the video extra of hf_jepa: pip install av") from error
        self.av, self.file, self.max_pixels = av, file, max_pixels
        self.container: Any = None
        try:
            self._read_header()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self.container is not None:
            self.container.close()

    def frames(self, indices: Sequence[int], short_side: int | None = None) -> list[np.ndarray]:
        """Upright RGB pictures for ascending `indices`, shrunk to `short_side` where they are larger."""
        pictures: list[np.ndarray] = []
        upcoming: Iterator[tuple[float, Any]] = iter(())
        shown = ahead = converted = None
        for index in indices:
            time = self.origin + (index + 0.5) / self.rate
            if shown is None or (self.can_seek and ahead and time - ahead[0] > SEEK_OVER_SECONDS):
                shown, upcoming = self._seek(time)
                ahead = next(upcoming, None)
            while ahead and ahead[0] <= time:
                shown, ahead = ahead, next(upcoming, None)
            if ahead is None and index >= (length := self._length_up_to(*shown)):
                self.length = length
                raise EndedEarly
            pictures.append(pictures[-1] if shown is converted else self._picture(shown[1], short_side))
            converted = shown
        return pictures

    def _open(self) -> None:
        self.close()
        self.file.seek(0)
        try:
            # With no protocol allowed, a playlist that is called clip.mp4 cannot make FFmpeg open anything else.
            options = {"protocol_whitelist": "none"}
            self.container = self.av.open(self.file, "r", container_options=options)
        except self.av.FFmpegError as error:
            raise UnreadableImage(f"{UNKNOWN_FORMAT}, or a damaged one") from error
        self.kind = self.container.format.name.partition(",")[0]
        if self.kind in TEXT_FORMATS:
            raise UnreadableImage(UNKNOWN_FORMAT)
        cover = self.av.stream.Disposition.attached_pic
        streams = [stream for stream in self.container.streams.video if not stream.disposition & cover]
        if not streams:
            raise UnreadableImage("a file with no video track")
        self.stream = streams[0]
        if (codec := self.stream.codec_context) is None:
            raise UnreadableImage("PyAV has no decoder for this video's codec")
        check_pixels(3 * codec.width * codec.height, self.max_pixels)
        codec.options = {"max_pixels": str(min(2 * self.max_pixels + 2**16, 2**31 - 1))}  # It counts its padding.
        codec.thread_count = 1  # Loader workers are the parallelism.

    def _read_header(self) -> None:
        self._open()
        stream = self.stream
        self.rate = float(stream.average_rate or stream.guessed_rate or USUAL_RATE)
        self.origin, first = next(self._decoded(), (0.0, None))
        if first is None:
            raise UnreadableImage("a video with no frame that can be decoded")
        self.can_seek = first.pts is not None or self.kind == "avi"  # A bare H.264 stream has no times.
        self.size = (round(first.width * (stream.sample_aspect_ratio or 1)), first.height)  # in square pixels
        self.orientation = _orientation_of(first)
        self.length = max(1, round((self._stated_seconds() or self._scanned_seconds()) * self.rate))

    def _stated_seconds(self) -> float | None:
        """The video track's duration in the header, if any. The container's may be that of a longer sound track."""
        if self.kind not in WITH_DURATION:
            return None
        if self.kind == "avi" and self.stream.frames:  # Its duration is a guess once its index is lost.
            return float(self.stream.frames * self.stream.time_base)
        if self.kind != "matroska":
            return float((self.stream.duration or 0) * self.stream.time_base)
        with suppress(KeyError, ValueError):
            hours, minutes, seconds = map(float, self.stream.metadata["DURATION"].split(":"))
            return max(0, 3600 * hours + 60 * minutes + seconds - self.origin)
        return None

    def _scanned_seconds(self) -> float:
        """Find the duration by reading every packet without decoding, as for a live recording with no header."""
        self._open()
        if not self.can_seek:
            return sum(1 for _ in self._packets()) / self.rate
        ends = (packet.pts + (packet.duration or 1) for packet in self._packets() if packet.pts is not None)
        return float(max(ends, default=0) * self.stream.time_base) - self.origin

    def _seek(self, time: float) -> tuple[tuple[float, Any], Iterator[tuple[float, Any]]]:
        """Seek to a frame no later than `time`. Return it and an iterator over the frames after it."""
        for earlier in SECONDS_EARLIER:
            with suppress(self.av.FFmpegError):
                if self.can_seek and time - earlier > self.origin + 1 / self.rate:
                    self.container.seek(int((time - earlier) / self.stream.time_base), stream=self.stream)
                else:
                    self._open()
                frames = self._decoded()
                if (first := next(frames, None)) and first[0] <= time:
                    return first, frames
        raise UnreadableImage("a video in which no frame can be found again")

    def _packets(self) -> Iterator[Any]:
        with suppress(self.av.FFmpegError):  # a damaged tail
            yield from (packet for packet in self.container.demux(self.stream) if packet.size)

    def _decoded(self) -> Iterator[tuple[float, Any]]:
        """Frames from here on, with their times. Damaged ones are left out, so the one before stays on screen."""
        time, bad_packets = -1 / self.rate, 0
        for packet in itertools.chain(self._packets(), [None]):  # None asks for the frames that are held back.
            try:
                frames, bad_packets = self.stream.codec_context.decode(packet), 0
            except self.av.FFmpegError:
                frames, bad_packets = [], bad_packets + 1
            if bad_packets > MAX_BAD_PACKETS:
                return
            for frame in frames:
                # AVI stores no times of display, and FFmpeg's guesses at them are out of order.
                stamp = frame.dts if self.kind == "avi" else frame.pts
                time = time + 1 / self.rate if stamp is None else float(stamp * self.stream.time_base)
                yield time, frame

    def _length_up_to(self, time: float, last_frame: Any) -> int:
        lasts = max(float((last_frame.duration or 0) * self.stream.time_base), 1 / self.rate)
        return max(1, round((time + lasts - self.origin) * self.rate))

    def _picture(self, frame: Any, short_side: int | None) -> np.ndarray:
        """Convert a frame to upright RGB. Its size follows the first frame's, even if the resolution changes later."""
        shrink = min(1.0, (short_side or math.inf) / min(self.size))
        width, height = (max(1, round(side * shrink)) for side in self.size)
        pixels = frame.to_ndarray(width=width, height=height, format="rgb24", threads=1)
        return upright(pixels, self.orientation)


def is_video(file: IO[bytes], max_pixels: int) -> bool:
    """Whether PyAV is installed, and finds more than one frame in `file`."""
    with suppress(UsageError, UnreadableImage), as_unreadable(), closing(VideoFile(file, max_pixels)) as video:
        return video.length > 1
    return False


def _orientation_of(frame: Any) -> int:
    """How a frame is turned and mirrored on screen. PyAV's `rotation` takes a mirror for half a turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return 1 if matrix is None else orientation_of_matrix(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3))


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
            try:
                video = VideoFile(file, self.settings.max_pixels)
            except UnreadableImage as error:
                raise UnreadableImage(f"its chunk {self.chunks[number].name} is no video: {error}") from error
            with closing(video):
                yield video
