"""Atomic file writes: a reader sees the whole of a file or none of it, even after a crash."""

import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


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
def atomic_file(path: Path, *, shared: bool = False) -> Iterator[Path]:
    """Yield a path to write, with the same suffix, which replaces `path` if the block succeeds.

    Pass `shared` where several processes may write `path` at once, as in a cache.
    """
    partial = path.with_name(f"{PARTIAL_SUFFIX}-{uuid.uuid4().hex * shared}{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yield an empty folder beside `folder`. Whatever the block leaves in it is deleted."""
    staging = folder.with_name(folder.name + PARTIAL_SUFFIX)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def move_files(staging: Path, folder: Path, last: str = "") -> None:
    """Move every file below `staging` into `folder`. The file named `last` moves last, to mark completion."""
    for path in sorted(filter(Path.is_file, staging.rglob("*")), key=lambda path: path.name == last):
        destination = folder / path.relative_to(staging)
        destination.parent.mkdir(exist_ok=True)
        path.replace(destination)
