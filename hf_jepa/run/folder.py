"""Choosing, checking and locking a run's output folder."""

import itertools
import os
from pathlib import Path

import filelock

from ..common.errors import UsageError
from ..evaluation.report.page import REPORT_FILE
from ..hub.files import PUBLISHED_FILES
from ..recipe.yaml_file import RECIPE_FILE
from ..training.checkpoints.files import steps_in
from ..training.loader_state import UNREADABLE_FILE
from ..training.reporting import METRICS_FILE

BEST_FOLDER = "best"
LOCK_FILE = ".lock"


def default_folder(name: str, *, last_used: bool) -> str:
    """Return the first of runs/NAME, runs/NAME-2, ... that does not exist, or with `last_used` the one before it."""
    folders = [Path("runs", name)]
    for number in itertools.count(2):
        if not folders[-1].exists():
            break
        folders.append(Path("runs", f"{name}-{number}"))
    return str(folders[-2] if last_used and len(folders) > 1 else folders[-1])


def check_free(folder: Path, *, may_restart: bool = False) -> None:
    """Refuse a folder in which a run would overwrite anything, except an attempt that saved nothing."""
    started = (folder / METRICS_FILE).exists() or ((folder / LOCK_FILE).exists() and (folder / RECIPE_FILE).exists())
    ours = () if started and may_restart else (METRICS_FILE, RECIPE_FILE, REPORT_FILE, UNREADABLE_FILE, BEST_FOLDER)
    taken = [name for name in (*ours, *PUBLISHED_FILES) if (folder / name).exists()]
    if steps_in(folder) or (taken and started and not may_restart):
        raise UsageError(
            f"{folder} already holds a run. Choose another --output_dir, or go on with --resume_from_checkpoint auto."
        )
    if taken:
        raise UsageError(
            f"{folder} has {taken[0]}, which a run from step 0 would overwrite. Choose another --output_dir."
        )
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"output_dir: {existing} is not a folder that can be written.")


def previous_path(path: Path) -> Path:
    """The first free one of NAME.previous.SUFFIX, NAME.previous-2.SUFFIX and so on."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.previous{ending}{path.suffix}") for ending in endings)
    return next(name for name in names if not os.path.lexists(name))


class FolderLock:
    """Keeps two runs out of one folder. The system releases it when its process dies."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = filelock.FileLock(folder / LOCK_FILE, blocking=False)

    @property
    def is_held(self) -> bool:
        return self._lock.is_locked

    def acquire(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout as error:
            raise UsageError(
                f"Another run is writing to {self.folder}. Stop it, or choose another --output_dir."
            ) from error
        except OSError as error:
            raise UsageError(f"output_dir: cannot write to {self.folder}: {error.strerror}.") from error

    def release(self) -> None:
        self._lock.release(force=True)
