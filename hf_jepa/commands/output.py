"""Writing a command's output: whole or not at all, and with a short message if the disk refuses it."""

import csv
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState

from ..common.atomic import atomic_file, cleanup_on_sigterm
from ..common.console import say
from ..common.errors import JepaError
from ..evaluation.features.feature_files import csv_cell
from ..training.faults import disk_full_cause


@contextmanager
def writing_to(place: Path | str, advice: str = "choose another place") -> Iterator[None]:
    """Wrap all work that writes to `place`. `advice` is the alternative to freeing space there."""
    try:
        with cleanup_on_sigterm():
            yield
    except JepaError:
        raise
    except Exception as error:  # pyarrow and safetensors wrap the system's errors in their own.
        if not (cause := disk_full_cause(error)):
            raise
        raise JepaError(
            f"The disk is full: writing to {place} failed ({cause}). Free some space, or {advice}."
        ) from error


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder for features that need not fit in memory."""
    with (
        writing_to(tempfile.gettempdir(), "set TMPDIR to another folder"),
        tempfile.TemporaryDirectory(prefix="hf-jepa-") as scratch,
    ):
        yield Path(scratch)


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """Yield the path to write in place of `path`, which is replaced only by a complete file."""
    with writing_to(path), atomic_file(path, shared=True) as partial:
        yield partial


def write_json(path: Path, content: Any) -> None:
    with output_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write a table from the main process. No cell of it can run as a formula in a spreadsheet."""
    if PartialState().is_main_process:
        with (
            output_file(path) as partial,
            partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
        ):
            csv.writer(file).writerows([header, *(map(csv_cell, row) for row in rows)])
        say(f"Wrote {path}")
