"""Atomic file writes: a reader sees the whole of a file or none of it, even after a crash."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import JepaError, disk_full_cause

PARTIAL_PREFIX = ".partial-"
LONGEST_KEPT_NAME = 50  # characters, so that a temporary name is never too long


class _Terminated(BaseException):
    """SIGTERM, as an exception."""


@contextmanager
def cleanup_on_sigterm() -> Iterator[None]:
    """Let SIGTERM unwind the block, so that its partial files are removed, before it ends the process as usual."""
    # Only the main process writes. Another might be waiting for it, where Python could not run a handler.
    is_writer = threading.current_thread() is threading.main_thread() and os.environ.get("RANK", "0") == "0"
    if not is_writer or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def unwind(*_: object) -> None:
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        raise SystemExit(128 + signal.SIGTERM) from None  # The first process of a container survives that.
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def writing_to(place: Path | str, advice: str = "choose another place") -> Iterator[None]:
    """Wrap work that writes to `place`, to explain a full disk. `advice` is the alternative to freeing space there."""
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


def partial_path(path: Path) -> Path:
    """A hidden name beside `path`, with the same suffix, which no other process and no user has."""
    return path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex}-{path.name[-LONGEST_KEPT_NAME:]}")


def remove_partial_folders(folder: Path, pattern: str) -> None:
    """Delete what killed writers left of the subfolders that match `pattern`. No live one may be writing those."""
    for partial in folder.glob(f"{PARTIAL_PREFIX}{'[0-9a-f]' * 32}-{pattern}"):
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write, with the same suffix, which replaces `path` if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder beside `folder`. Whatever the block leaves in it is deleted."""
    staging = partial_path(folder)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def move_files(staging: Path, folder: Path, last: str = "") -> None:
    """Move every file below `staging` into `folder`. The file named `last` moves last, to mark completion."""
    for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == last):
        destination = folder / path.relative_to(staging)
        destination.parent.mkdir(parents=True, exist_ok=True)
        path.replace(destination)
