"""Caches of decoded images: on disk, with a file for each, and in memory for a small data set."""

import hashlib
import math
import os
import shutil
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..common.atomic import atomic_file
from ..common.errors import UsageError
from .decoding import is_file
from .formats import UnreadableImage
from .reading import CENTRE, ImageReader, as_unreadable
from .settings import DataSettings
from .table import Fetched, Item, SampleTable
from .workers import load_in_workers

VERSION = 3  # Raise it when the same file would be read as other pixels. Caches are then rebuilt.
DECIDING_KEYS = {"shrink_to", "num_channels", "bands", "high_precision", "intensity_window", "max_pixels"}
LEAST_FREE_BYTES = 2 * 10**9
IMAGES_AT_ONCE = 8
ENTRY_BYTES = 1000  # that Python needs for a tensor and its key


def pixel_settings(settings: DataSettings, *more_keys: str) -> dict[str, Any]:
    """All that decides an image's pixels, besides its file."""
    return {"version": VERSION, **settings.model_dump(include={*DECIDING_KEYS, *more_keys})}


@dataclass(frozen=True)
class CachedReader(ImageReader):
    """An `ImageReader` with a disk cache. Entries are keyed by their source and settings, so they are never stale.

    Any number of processes and runs can share the folder.
    """

    folder: Path = Path()
    least_free_bytes: float = math.inf  # Nothing is added once the disk has less free space than this.

    @classmethod
    def open(cls, reader: ImageReader, folder: Path, read_only: bool = False) -> "CachedReader":
        """Wrap `reader` with a cache in `folder`. It leaves half of the free disk space, which checkpoints may need."""
        settings = reader.settings
        if settings.cache_dir:
            settings.check_outside(folder, "data.cache_dir")
        if read_only:
            return cls(settings, reader.image_size, folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"data.cache_dir: cannot make {folder}: {error.strerror}.") from error
        return cls(settings, reader.image_size, folder, max(LEAST_FREE_BYTES, shutil.disk_usage(folder).free / 2))

    def describe_cache(self) -> str:
        shrunk = f", shrunk to {side} px," if (side := self.settings.shrink_to) else ""
        return f"decoded images{shrunk} in {self.folder}" + ("" if self.settings.cache_dir else ", until the run ends")

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        fetched, entry = self._fetch(item)
        if entry:
            with suppress(OSError, ValueError, EOFError):  # absent or damaged
                return torch.from_numpy(np.load(entry, allow_pickle=False)).permute(2, 0, 1)
        return self._decode_and_keep(fetched, entry)

    def add(self, item: Item) -> None:
        fetched, entry = self._fetch(item)
        if entry and not entry.exists():
            self._decode_and_keep(fetched, entry)

    def fill(self, images: SampleTable, rows: range, workers: int, seconds: float) -> None:
        """Cache `rows` for up to about `seconds`. Give up as soon as it is clear that most would take longer."""
        started = time.monotonic()
        parts = [rows[start : start + IMAGES_AT_ONCE] for start in range(0, len(rows), IMAGES_AT_ONCE)]
        filling = _Filling(self, images, parts)
        for part in load_in_workers(filling, workers):
            done = (part + 1) / len(parts)
            if time.monotonic() - started > seconds * min(1, 0.1 + 2 * done):
                break

    def _fetch(self, item: Item) -> tuple[Item, Path | None]:
        """Return the item with its stored data already fetched, and the path of its cache entry if it is a file."""
        with as_unreadable():
            stored = item.fetch()
            return item._replace(fetch=Fetched(stored)), self._entry(stored) if is_file(stored) else None

    def _decode_and_keep(self, item: Item, entry: Path | None) -> Tensor:
        image = super().read(item)  # `where` is only for `native_crop`, which is never cached.
        if entry and self.least_free_bytes < math.inf:
            self._write(entry, image)
        return image

    def _entry(self, stored: Any) -> Path:
        digest = hashlib.sha256(ascii(pixel_settings(self.settings)).encode())
        digest.update(identity_of(stored))
        name = digest.hexdigest()
        return self.folder / name[:2] / f"{name[2:32]}.npy"

    def _write(self, entry: Path, image: Tensor) -> None:
        try:
            if shutil.disk_usage(self.folder).free < self.least_free_bytes:
                raise OSError("the free space is left to checkpoints")
            entry.parent.mkdir(exist_ok=True)
            with atomic_file(entry) as partial:
                np.save(partial, image.permute(1, 2, 0).contiguous().numpy())
        except OSError as error:
            reason = error.strerror or error
            warnings.warn(f"No more images are cached in {self.folder}: {reason}.", stacklevel=1)


def identity_of(stored: Any) -> bytes:
    """Bytes that change when the image does. For a file they are its size, time and path, so it is not read."""
    if isinstance(stored, str | os.PathLike):
        status = Path(stored).stat()
        return ascii([status.st_size, status.st_mtime_ns, str(Path(stored).absolute())]).encode()
    return stored if isinstance(stored, bytes) else ascii(np.shape(stored)).encode() + np.asarray(stored).tobytes()


@dataclass
class _Filling(Dataset):
    reader: CachedReader
    images: SampleTable
    parts: Sequence[range]

    def __len__(self) -> int:
        return len(self.parts)

    def __getitem__(self, part: int) -> int:
        for row in self.parts[part]:
            with suppress(UnreadableImage):  # Training counts and reports it later.
                self.reader.add(self.images.item(row))
        return part


@dataclass
class MemoryCache:
    """Keeps each image of up to `bytes_per_image`, so that a data set which is far too large takes no memory."""

    bytes_per_image: float = 0
    most_images: int = 1  # A data set that encodes random transforms has endless different files.
    images: dict[object, Tensor] = field(default_factory=dict)

    def read(self, reader: ImageReader, item: Item, where: tuple[float, float]) -> Tensor:
        if self.bytes_per_image < ENTRY_BYTES or reader.reads_a_part:
            return reader.read(item, where)
        with as_unreadable():
            stored = item.fetch()
        key = hashlib.sha256(stored).digest() if isinstance(stored, bytes) else stored
        # Pixels that a data set hands over may come from a random transform.
        if not (is_file(stored) and key in self.images):
            image = reader.read(item._replace(fetch=Fetched(stored)), where)
            fits = len(self.images) < self.most_images and image.nbytes + ENTRY_BYTES <= self.bytes_per_image
            if not (is_file(stored) and fits):
                return image
            self.images[key] = image
        return self.images[key].clone()  # A batch builder may write to it.
