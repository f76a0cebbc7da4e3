"""Noticing that samples were replaced under their old names, by checksums of a seeded few."""

import os
import time
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from .formats import UnreadableImage
from .reading import ImageReader, as_unreadable
from .rng import Purpose, generator
from .table import SampleTable
from .video.frames import Frames

MAX_SAMPLES, MIN_SAMPLES = 1000, 32
MAX_SECONDS = 2.0  # after which a slow disk has been asked for enough
BLOCK_BYTES = 64 * 1024  # Of a large file, three blocks are read.
UNKNOWN = "-"


def checksums(images: SampleTable) -> str:
    """A word for each of some seeded samples. It depends on their bytes, and not on their place or their dates."""
    words, started = list[str](), time.monotonic()
    for row in _rows(images):
        fetch = images.columns["fetch"][row]
        if len(words) >= MIN_SAMPLES and time.monotonic() - started > MAX_SECONDS:
            break
        word = _word_for(fetch, images.is_costly_to_describe)
        if not getattr(fetch, "file", None) and word != _word_for(fetch, images.is_costly_to_describe):
            return ""  # The data set has a random transform.
        words.append(word)
    return " ".join(words)


def replaced_sample(
    images: SampleTable, then: str, now: str, reader: ImageReader, unreadable: Collection[str]
) -> str | None:
    """The name of a sample whose `checksums` differ. One that was `unreadable`, or has become so, does not count."""
    for row, before, after in zip(_rows(images), then.split(), now.split(), strict=False):
        if before != after and UNKNOWN not in (before, after) and (item := images.item(row)).name not in unreadable:
            with suppress(UnreadableImage):
                reader.read(item)
                return item.name
    return None


def _rows(images: SampleTable) -> list[int]:
    return generator(0, Purpose.SUBSET).permutation(len(images))[:MAX_SAMPLES].tolist()


def _word_for(fetch: Callable[[], Any], is_costly: bool) -> str:
    file = getattr(fetch, "file", None)
    if file and "://" in file:
        return UNKNOWN
    try:
        with as_unreadable():
            # A torch data set would decode and transform the file.
            return f"{_checksum(file if file and is_costly else fetch()):08x}"
    except UnreadableImage:
        return UNKNOWN


def _checksum(stored: Any) -> int:
    if isinstance(stored, Frames):
        return _checksum([fetch() for fetch in _ends_and_middle(stored.fetchers)])
    if isinstance(stored, list | tuple):
        return zlib.crc32(ascii([_checksum(frame) for frame in _ends_and_middle(stored)]).encode())
    if isinstance(stored, str | os.PathLike):
        path = Path(stored)
        return _checksum(sorted(path.glob("[!.]*"))) if path.is_dir() else _checksum_of_file(path)
    if isinstance(stored, Tensor):
        stored = stored.float().numpy(force=True)
    if not isinstance(stored, bytes):
        stored = np.asarray(stored, dtype=np.float32).tobytes()
    return zlib.crc32(stored)


def _ends_and_middle(parts: Any) -> list[Any]:
    return [parts[index] for index in sorted({0, len(parts) // 2, len(parts) - 1})]


def _checksum_of_file(path: Path) -> int:
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= 3 * BLOCK_BYTES:
            return zlib.crc32(file.read())
        checksum = zlib.crc32(str(size).encode())
        for start in (0, (size - BLOCK_BYTES) // 2, size - BLOCK_BYTES):
            file.seek(start)
            checksum = zlib.crc32(file.read(BLOCK_BYTES), checksum)
    return checksum
