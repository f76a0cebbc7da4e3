"""Videos that are kept as images or arrays, with the interface of a file."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from ..formats import UnreadableImage, has_image_suffix, is_system_file
from ..reading import ImageReader
from ..settings import DataSettings
from ..table import Item

NOT_FOOTAGE = re.compile(r"flow|depth|mask|(^|[\W_])[xyuv]([\W_]|$)")
OTHER_SERIES = "images of a second series among a video's frames, such as optical flow"


@dataclass(frozen=True)
class Frames:
    """A video that is kept as one image for each frame. It is its own `Item.fetch`."""

    fetchers: Sequence[Callable[[], Any]]
    file: str | None = None  # their folder

    def __call__(self) -> "Frames":
        return self


def is_frame(value: Any) -> bool:
    """Whether `value` is a single image, or the path of one."""
    if isinstance(value, str | os.PathLike):
        return has_image_suffix(os.fspath(value))
    return hasattr(value, "getbands") or getattr(value, "ndim", 0) in (2, 3)


def in_natural_order(name: str) -> list[Any]:
    """A sort key under which 2.jpg comes before 10.jpg."""
    parts = re.split(r"(\d+)", name.lower())
    return [[int(part) if number % 2 else part for number, part in enumerate(parts)], name]


def main_series(names: Sequence[str]) -> list[str]:
    """The frames among the images of a folder. Of several series that share numbers, one is the footage.

    That is the longest whose name does not say that it holds optical flow, as `flow_x_0001.jpg` does.
    """
    series: dict[str, dict[str, int]] = {}
    for name in names:
        if numbered := re.fullmatch(r"(.*?)(\d+)(\D*)", name.rpartition("/")[2].rpartition(".")[0].lower()):
            series.setdefault(f"{numbered[1]}#{numbered[3]}", {})[name] = int(numbered[2])
    series = {pattern: own for pattern, own in sorted(series.items()) if len(own) > 1}
    if len(series) < 2:
        return list(names)
    main = series.pop(max(series, key=lambda pattern: (not NOT_FOOTAGE.search(pattern), len(series[pattern]))))
    numbers = set(main.values())
    # Series such as `part1_#` and `part2_#` differ only in a number, and play one after the other.
    main_letters = _letters(next(iter(main)))
    beside = {
        name
        for own in series.values()
        if not numbers.isdisjoint(own.values())
        for name in own
        if _letters(name) != main_letters
    }
    return [name for name in names if name not in beside]


def _letters(name: str) -> str:
    return re.sub(r"\d", "", name.rpartition(".")[0].lower())


class FrameSequence:
    """`Frames` with the interface of a `VideoFile`. Every frame is resized to match the first that is read."""

    def __init__(self, frames: Frames, settings: DataSettings) -> None:
        self.fetchers = frames.fetchers
        self.reader = ImageReader(settings)
        self.length, self.rate = len(frames.fetchers), settings.folder_frame_rate
        if not self.length:
            raise UnreadableImage("a video with no frames")

    def frames(self, indices: Sequence[int], short_side: int | None = None) -> list[np.ndarray]:
        pictures: dict[int, np.ndarray] = {}
        size = None
        for index in dict.fromkeys(indices):
            try:
                image = self._read(index, short_side)
            except UnreadableImage as error:
                raise UnreadableImage(f"frame {index + 1}: {error}" if self.length > 1 else str(error)) from error
            shrink = min(1.0, short_side / min(image.shape[1:])) if short_side else 1
            size = size or [max(1, round(side * shrink)) for side in image.shape[1:]]
            pictures[index] = TF.resize(image, size).permute(1, 2, 0).numpy()
        return [pictures[index] for index in indices]

    def _read(self, index: int, short_side: int | None) -> Tensor:
        pixels = self.reader.stored_pixels(Item(index, None, self.fetchers[index]), short_side or 0)
        return self.reader.to_tensor(pixels)


class FrameArray:
    """A uint8 array (frames, height, width, 1 or 3) with the interface of a `VideoFile`."""

    def __init__(self, pixels: np.ndarray, rate: float) -> None:
        self.pixels, self.length, self.rate = pixels, len(pixels), rate

    def frames(self, indices: Sequence[int], short_side: int | None = None) -> np.ndarray:
        return self.pixels[list(indices)]


def frames_in(folder: Path) -> Frames:
    names = [path.name for path in folder.iterdir() if has_image_suffix(path.name) and not is_system_file(path.name)]
    frames = main_series(names)
    if len(frames) < len(names):
        warnings.warn(f"Skipped {OTHER_SERIES}.", stacklevel=1)
    return Frames([partial(Path, folder, name) for name in sorted(frames, key=in_natural_order)])
