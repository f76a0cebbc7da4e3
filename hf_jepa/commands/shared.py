"""What commands do before their work: checking options, starting the processes, and opening the data."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..common.atomic import writing_to
from ..common.console import say
from ..common.errors import UsageError, did_you_mean
from ..common.machine import Machine, asked_threads, keep_freed_memory
from ..common.outputs import Outputs
from ..common.scratch import remove_abandoned_folders, scratch_folder
from ..data.settings import DataSettings
from ..data.sources.locations import list_source
from ..data.sources.masks import MASKS, MASKS_NOTE
from ..data.sources.source import KnownSamples, Listings, Source, Split
from ..data.table import SampleTable
from ..evaluation.features.gallery import FeatureFile
from ..evaluation.features.stored_samples import source_of_features
from ..recipe.schema import Recipe
from ..training.devices import join_processes


def data_settings(given: dict[str, Any], allowed: tuple[str, ...] = ()) -> DataSettings:
    """Build `DataSettings` from a command's keyword options. `allowed` lists the dotted keys that it takes."""
    names = [key.removeprefix("data.") for key in allowed]
    if unknown := [name for name in given if name not in names]:
        raise UsageError(f"This function has no option {unknown[0]}.{did_you_mean(unknown[0], names)}")
    return Recipe.from_layers({f"data.{key}": value for key, value in given.items()}).data


def start(batch_size: int | None, num_workers: int | None) -> tuple[torch.device, int]:
    """Set up the processes and threads for a command, and return its device and number of loader workers."""
    if (batch_size is not None and batch_size < 1) or (num_workers or 0) < 0:
        raise UsageError("batch_size must be at least 1, and num_workers at least 0.")
    state = join_processes()
    remove_abandoned_folders()
    machine = Machine.detect(state.device, state.num_processes)
    torch.set_num_threads(asked_threads() or machine.cores)
    keep_freed_memory()
    automatic = min(machine.cores - 1, 8) if machine.device == "cuda" else 0
    return state.device, automatic if num_workers is None else num_workers


def open_source(data: Any, settings: DataSettings, outputs: Outputs, takes_features: bool = False) -> Source:
    """Open a place or a Python data set, whose labels are at most copied, and say what is not used."""
    if (source := open_with_any_labels(data, settings, outputs, takes_features=takes_features)).label_error:
        raise source.label_error
    return say_notes(source)


def open_with_any_labels(
    data: Any,
    settings: DataSettings,
    outputs: Outputs,
    listings: Listings | None = None,
    known: KnownSamples | None = None,
    takes_features: bool = False,
) -> Source:
    """Open one of a command's several sources, in silence. `data.label_column` may be meant for another.

    A table whose files cannot be found may name the samples of `known`.
    """
    outputs.check_inputs([data, settings.root, settings.relevance, settings.sentences])
    if features := FeatureFile.written_by_embed(data):
        if not takes_features:
            raise UsageError(f"{data} holds features, and this needs the pictures themselves.")
        return source_of_features(features, settings)
    listings = Listings() if listings is None else listings
    source = settings.opened_as_either(lambda: list_source(data, settings, listings, True, known), "this command")
    outputs.check_files(source.files())
    if source.label_error:
        if source.label_error.has_columns:
            raise source.label_error
        source.notes.append(f"{source.location} has no {settings.label_column!r}, so its labels are its own.")
    return source


def say_notes(source: Source, uses_masks: bool = False) -> Source:
    if uses_masks and any(table.has("mask") for table in source.tables):  # They are then not left out.
        del source.skipped[MASKS]
        source.notes = [note for note in source.notes if not note.startswith(MASKS_NOTE)]
    for line in [*source.skip_notes, *(f"Note: {note}" for note in source.all_notes)]:
        say(line)
    return source


@contextmanager
def features_folder() -> Iterator[Path]:
    """Yield a temporary folder for features that need not fit in memory."""
    with writing_to(tempfile.gettempdir(), "set TMPDIR to another folder"), scratch_folder() as folder:
        yield folder


def sample_name(row: Mapping[str, Any]) -> str | int:
    """A sample's `id`, with its `split` if that is only a row number, and with the `start` of its span."""
    is_row_number = str(row["id"]).isdecimal() or str(row["id"]).startswith("shard ")
    name = f"{row['split']}/{row['id']}" if row.get("split") and is_row_number else row["id"]
    return f"{name} from {float(row['start']):.2f} s" if "start" in row else name


def named_samples(source: Source, splits: Sequence[str] = ()) -> SampleTable:
    """The samples in some `splits` of `source`, or in all that are no streams, with the ids that tables give them."""
    tables = [SampleTable.of([])]
    for name in splits or source.splits:
        if isinstance(table := source.splits[name], SampleTable):
            split = len(source.splits) > 1 and name
            tables.append(
                table.with_columns(id=(sample_name({"id": id, "split": split}) for id in table.columns["id"]))
            )
    return SampleTable.joined(tables[1:] or tables)


def whole(split: Split, command: str) -> SampleTable:
    if not isinstance(split, SampleTable):
        raise UsageError(f"`{command}` cannot take a stream. Download the data first.")
    return split
