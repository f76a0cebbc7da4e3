"""A run's caches of decoded images: where they are, and when they are filled."""

import time
from contextlib import ExitStack
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from ..common.console import say
from ..common.machine import Machine
from ..common.scratch import scratch_folder
from ..data.cache import CachedReader, MemoryCache
from ..data.opening import RunData
from ..data.reading import ImageReader
from ..recipe.schema import Recipe
from .plan import global_batch

FILLING_SHARE = 1 / 3  # of `max_minutes`
MEMORY_SHARE, MAX_MEMORY_BYTES = 0.15, 4e9  # The share is of the host's memory.


def with_cache(reader: ImageReader, recipe: Recipe, cleanup: ExitStack) -> ImageReader:
    """Wrap `reader` in a cache of decoded images if the recipe has one. Every process must call this."""
    if recipe.data.cache_dir:
        return CachedReader.open(reader, Path(recipe.data.cache_dir).expanduser(), read_only=recipe.dry_run)
    if not recipe.data.temporary_cache:
        return reader
    # The processes of a machine share the folder of their first.
    state = PartialState()
    folders = gather_object([cleanup.enter_context(scratch_folder()) if state.is_local_main_process else None])
    return CachedReader.open(reader, folders[state.process_index - state.local_process_index])


def memory_cache(recipe: Recipe, images: int | None, machine: Machine) -> MemoryCache:
    """Size the cache in memory for an epoch of `images`. Workers have none, as each would need all of them."""
    if recipe.dataloader_num_workers or recipe.data.is_video or not images:
        return MemoryCache()
    return MemoryCache(min(MEMORY_SHARE * machine.host_memory, MAX_MEMORY_BYTES) / images, images)


def fill_cache(reader: ImageReader, data: RunData, recipe: Recipe, machine: Machine, started: float) -> None:
    """Fill the cache before steps are timed for `max_minutes`, so that the timing matches the speed of training."""
    if not isinstance(reader, CachedReader) or recipe.max_minutes is None or recipe.dry_run or data.size is None:
        return
    if recipe.is_set("max_steps") and recipe.max_steps * global_batch(recipe, machine) < data.size:
        return  # No image comes twice.
    seconds = started + FILLING_SHARE * 60 * recipe.max_minutes - time.monotonic()
    if seconds > 0:
        say(f"Decoding the images into the cache, for at most {seconds:.0f} s.")
        own_rows = range(PartialState().local_process_index, len(data.train), machine.neighbours)
        reader.fill(data.train, own_rows, recipe.dataloader_num_workers, seconds)
