"""A run's caches, of decoded images and of a prior's slots: where they are, and when they are filled."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..common.console import say
from ..common.errors import UsageError
from ..common.machine import Machine
from ..data.cache import CachedReader
from ..data.opening import RunData
from ..data.reading import ImageReader
from ..objectives.prior.objective import Prior
from ..recipe.schema import Recipe
from ..training.processes import on_main_process
from ..training.trainer import Trainer
from .plan import global_batch

FILLING_SHARE = 1 / 3  # of `max_minutes`


def with_cache(reader: ImageReader, recipe: Recipe, cleanup: ExitStack) -> ImageReader:
    """Every process must call this."""
    if recipe.data.cache_dir:
        return CachedReader.open(reader, Path(recipe.data.cache_dir).expanduser(), read_only=recipe.dry_run)
    if not recipe.data.temporary_cache:
        return reader
    # One name for all, so that the processes of a machine share it.
    folder = Path(tempfile.gettempdir(), f"hf_jepa-cache-{on_main_process(lambda: uuid.uuid4().hex)}")
    folder.mkdir(mode=0o700, exist_ok=True)
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    return CachedReader.open(reader, folder)


def fill_cache(reader: ImageReader, data: RunData, recipe: Recipe, machine: Machine, started: float) -> None:
    """Only for a time budget, whose steps must be timed at the speed that they will have."""
    if not isinstance(reader, CachedReader) or recipe.max_minutes is None or recipe.dry_run or data.size is None:
        return
    if recipe.is_set("max_steps") and recipe.max_steps * global_batch(recipe, machine) < data.size:
        return  # No image comes twice.
    seconds = started + FILLING_SHARE * 60 * recipe.max_minutes - time.monotonic()
    if seconds > 0:
        say(f"Decoding the images into the cache, for at most {seconds:.0f} s.")
        own_rows = range(PartialState().local_process_index, len(data.train), machine.neighbours)
        reader.fill(data.train, own_rows, recipe.dataloader_num_workers, seconds)


def cache_latents(trainer: Trainer, data: RunData, recipe: Recipe, exports: Callable[[], dict[str, Any]]) -> None:
    """Once a resume has brought the tokenizer's weights. Every process must call this."""
    if not (isinstance(prior := trainer.objective, Prior) and prior.settings.latent_cache):
        return
    if data.size is None:
        raise UsageError("objective.latent_cache cannot go with a stream. Leave it out.")
    if recipe.dry_run:
        say("The latent cache is not built in a dry run, so steps are timed without it.")
        return
    tokenizer, workers = exports()[""].tokenizer, recipe.dataloader_num_workers
    trainer.data.reader = prior.cached_reader(tokenizer, data.train, trainer.data.reader, workers)
