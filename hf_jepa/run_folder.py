"""The folder that a run writes."""

import itertools
import os
from pathlib import Path

from .errors import UsageError
from .hub.files import PUBLISHED_FILES
from .training.reporting import METRICS_FILE

RECIPE_FILE = "recipe.yaml"


def unused_folder(name: str) -> str:
    candidates = (Path("runs", name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return str(next(folder for folder in candidates if not folder.exists()))


def check_free(folder: Path) -> None:
    """Refuse a folder in which a run would overwrite anything."""
    if taken := [name for name in (METRICS_FILE, RECIPE_FILE, *PUBLISHED_FILES) if (folder / name).exists()]:
        holds = "a run" if METRICS_FILE in taken else f"{taken[0]}, which a run would overwrite"
        raise UsageError(f"{folder} already holds {holds}. Choose another --output_dir.")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UsageError(f"output_dir: {existing} is not a folder that can be written.")
