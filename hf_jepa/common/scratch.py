"""Temporary folders for users' pictures and features, which do not outlast a process that is killed."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

PREFIX = "hf_jepa-scratch-"
LOCK_FILE, LOCKED_FILE = "lock", "locked"  # The second appears once the first is held.
# Its input ends when the owner and its loader workers have died, however they did.
JANITOR = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder in TMPDIR, and delete it afterwards.

    If this process is killed, a small one that waits for it deletes the folder. If both are, as by a power cut or a
    cluster's scheduler, the next `remove_abandoned_folders` does.
    """
    folder = Path(tempfile.mkdtemp(prefix=PREFIX))
    janitor = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", JANITOR, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that a signal to the whole group spares it
    )
    with janitor:
        try:
            with filelock.FileLock(folder / LOCK_FILE):
                (folder / LOCKED_FILE).touch()
                yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()  # A forked worker may still hold its input open.


def remove_abandoned_folders() -> None:
    """Delete the scratch folders whose owners have died. The system releases a dead process's lock."""
    for mark in Path(tempfile.gettempdir()).glob(f"{PREFIX}*/{LOCKED_FILE}"):
        with suppress(OSError):  # It is in use, or another process was first.
            if os.name == "nt" or mark.parent.lstat().st_uid == os.getuid():
                with filelock.FileLock(mark.with_name(LOCK_FILE), blocking=False):
                    pass
                shutil.rmtree(mark.parent)
