"""Writing a command's output: whole or not at all, and with a short message if the disk refuses it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..common.atomic import atomic_file, cleanup_on_sigterm
from ..common.errors import JepaError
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
def output_file(path: Path) -> Iterator[Path]:
    """Yield the path to write in place of `path`, which is replaced only by a complete file."""
    with writing_to(path), atomic_file(path, shared=True) as partial:
        yield partial


def write_json(path: Path, content: Any) -> None:
    with output_file(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")
