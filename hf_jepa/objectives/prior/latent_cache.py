"""The fixed views that a prior is trained on, and their slots in memory-mapped files that later runs use again."""

import hashlib
import math
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import Dataset

from ...common.atomic import atomic_file
from ...common.console import progress_bar
from ...common.errors import UsageError
from ...data.cache import identity_of, pixel_settings
from ...data.formats import UnreadableImage
from ...data.reading import CENTRE, ImageReader, as_unreadable
from ...data.table import Item, SampleTable
from ...data.transforms import Normalize, evaluation_view
from ...data.workers import load_in_workers

VERSION = 1  # Raise it when the same tokenizer and image would give other slots.
SHARD_IMAGES = 4096
VIEWS_AT_ONCE = 128
VIEW_COUNTS = {"centre": 1, "mirror": 2, "ten_crop": 20}
ZOOMS = (1.05, 1.1)


@dataclass(frozen=True)
class LatentReader(ImageReader):
    """Reads an image as its slots, (views, slots, channels). `LatentCache.fill` tells it where they are."""

    files: list[Path] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)  # by an item's name
    built: list[int] = field(default_factory=list)  # the numbers of the files that no earlier run had left

    def read(self, item: Item, where: tuple[float, float] = CENTRE) -> Tensor:
        shard, row = divmod(self.rows[item.name], SHARD_IMAGES)
        slots = torch.tensor(_mapped(self.files[shard])[row])
        if slots.isnan().any():
            super().read(item)  # raises with the real reason, if the image is still unreadable
            raise UnreadableImage("it could not be read when the latent cache was built; the next run will add it")
        return slots

    def describe_cache(self) -> str:
        found = len(self.files) - len(self.built)
        return f"slots in {self.files[0].parent}; {found} of {len(self.files)} files were there"


class LatentCache:
    """Caches slots on disk. Files are named by a hash of their inputs and written atomically, so none is ever stale."""

    subset = None

    def __init__(self, folder: Path, views: range, slot_shape: tuple[int, ...], images: ImageReader) -> None:
        self.folder, self.views, self.image_reader = folder, views, images
        self.row_shape = (len(views), *slot_shape)
        self.reader = LatentReader(images.settings, images.image_size)

    def fill(self, model: Any, images: SampleTable, workers: int) -> float:
        """Write the missing cache files, sharing the work among the processes. Every process must call this."""
        self.tokenizer, reader = model.tokenizer, self.image_reader
        deciding = pixel_settings(reader.settings, "native_crop", "image_mean", "image_std")
        self.key = hashlib.sha256(ascii([VERSION, self.views, self.row_shape, reader.image_size, deciding]).encode())
        for tensor in self.tokenizer.state_dict().values():
            self.key.update(tensor.cpu().contiguous().numpy().tobytes())

        state = PartialState()
        shards = [range(first, min(len(images), first + SHARD_IMAGES)) for first in range(0, len(images), SHARD_IMAGES)]
        own = {
            number: self._file(images, shards[number])
            for number in range(len(shards))[state.process_index :: state.num_processes]
        }
        missing = [number for number, file in own.items() if not self._is_usable(file, images, shards[number])]
        self._check_space(sum(gather_object([sum(len(shards[number]) for number in missing)])))
        for number in progress_bar(missing, desc="Caching slots", disable=not missing):
            self._write(own[number], images, shards[number], workers)

        files = [file for _, file in sorted(gather_object(list(own.items())))]
        with state.local_main_process_first():  # A machine that does not share the folder makes the rest itself.
            for file, rows in zip(files, shards, strict=True):
                if not self._is_whole(file, rows):
                    self._write(file, images, rows, workers)
        _mapped.cache_clear()
        self.reader.files.extend(files)
        self.reader.rows.update((item.name, row) for row, item in enumerate(images.items()))
        self.reader.built.extend(gather_object(missing))
        return 0.0

    def _file(self, images: SampleTable, rows: range) -> Path:
        digest = self.key.copy()
        for row in rows:
            identity = b""
            with suppress(UnreadableImage), as_unreadable():
                identity = identity_of(images.item(row).fetch())
            digest.update(hashlib.sha256(identity).digest())
        return self.folder / f"{digest.hexdigest()[:32]}.npy"

    def _is_whole(self, file: Path, rows: range) -> bool:
        with suppress(OSError, ValueError, EOFError):
            return np.lib.format.open_memmap(file, mode="r").shape == (len(rows), *self.row_shape)
        return False

    def _is_usable(self, file: Path, images: SampleTable, rows: range) -> bool:
        """Whether a cache file is complete, and lacks no image that has since become readable, as after a timeout."""
        if not self._is_whole(file, rows):
            return False
        lacking = np.flatnonzero(np.isnan(np.lib.format.open_memmap(file, mode="r")[:, 0, 0, 0]))
        viewed = _Viewed(images, rows, self.views, self.image_reader)
        return all(viewed[place][1] is None for place in lacking.tolist())

    def _check_space(self, images: int) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"objective.latent_cache: cannot make {self.folder}: {error.strerror}.") from error
        needed, free = 4 * images * np.prod(self.row_shape), shutil.disk_usage(self.folder).free
        if needed > free:
            raise UsageError(f"objective.latent_cache needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free.")

    @torch.no_grad()
    def _write(self, file: Path, images: SampleTable, rows: range, workers: int) -> None:
        """Encode the images at `rows`, and write their slots to `file`. An unreadable image's row is NaN."""
        config, slots = self.tokenizer.config, np.full((len(rows), *self.row_shape), np.nan, dtype=np.float32)
        normalize = Normalize(config.image_mean, config.image_std).to(self.tokenizer.device)
        viewed = _Viewed(images, rows, self.views, self.image_reader)
        at_once = max(1, VIEWS_AT_ONCE // len(self.views))
        for batch in load_in_workers(viewed, workers, batch_size=at_once, collate=list):
            if read := {place: views for place, views in batch if views is not None}:
                encoded = self.tokenizer.encode(normalize(torch.cat(list(read.values())).to(self.tokenizer.device)))
                slots[list(read)] = encoded[:, : self.row_shape[1]].reshape(-1, *self.row_shape).cpu().numpy()
        try:
            with atomic_file(file) as partial:
                np.save(partial, slots)
        except OSError as error:
            raise UsageError(f"objective.latent_cache: cannot write to {self.folder}: {error.strerror}.") from error


@dataclass
class _Viewed(Dataset):
    images: SampleTable
    rows: range
    views: range
    reader: ImageReader

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> tuple[int, Tensor | None]:
        try:
            image = self.reader.read(self.images.item(self.rows[place]))
        except UnreadableImage:  # The training loop reports unreadable images.
            return place, None
        return place, torch.stack([fixed_view(image, self.reader.image_size, number) for number in self.views])


@lru_cache(maxsize=512)  # Each holds a file open.
def _mapped(file: Path) -> np.ndarray:
    return np.lib.format.open_memmap(file, mode="r")


def fixed_view(image: Tensor, size: int, number: int) -> Tensor:
    """Return the fixed view of `image` that has this `number`. Views 0 and 1 are the centre crop.

    Odd numbers are mirrored. From 2 on they are the four corners and the centre of two larger centre crops.
    """
    crop, is_mirrored = divmod(number, 2)
    if crop == 0:
        view = evaluation_view(image, size)
    else:
        zoom, place = divmod(crop - 1, 5)
        larger = evaluation_view(image, side := math.floor(ZOOMS[zoom] * size))
        spare = side - size
        top, left = [(0, 0), (0, spare), (spare, 0), (spare, spare), (spare // 2, spare // 2)][place]
        view = larger[..., top : top + size, left : left + size]
    return view.flip(-1) if is_mirrored else view


def view_numbers(kind: str) -> range:
    first = 2 if kind == "ten_crop" else 0
    return range(first, first + VIEW_COUNTS[kind])
