"""Finding out whether loader workers can start where they are spawned and not forked, as on macOS and Windows.

A spawned worker runs the user's script again, and is sent its data as a pickle. If it dies on the way, Python can wait
for ever to write that pickle, so a process that is sent almost nothing goes first.
"""

import multiprocessing
import os
import pickle
import sys
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from .errors import first_line

TRIAL_VARIABLE = "_HF_JEPA_TRIAL_WORKER"  # set for the process that goes first


def exit_if_rerunning_the_script() -> None:
    """End the trial process if it reached a command while importing the user's script, or it would repeat the work."""
    if TRIAL_VARIABLE in os.environ and getattr(multiprocessing.current_process(), "_inheriting", False):
        sys.exit("A trial loader worker ran this script again, and was stopped before it repeated the work.")


def obstacle_to_workers(work: Any) -> str | None:
    """Say why a worker that is given `work` could not start, and how to fix that. None if it could."""
    if multiprocessing.get_start_method() == "fork":
        return None
    with Path(os.devnull).open("wb") as nowhere:
        pickler = _ScriptDefinitions(nowhere)
        try:
            pickler.dump(work)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            return f"their data cannot be pickled ({first_line(error)}). Use top-level functions and classes in it."
    if _can_spawn_with(tuple(pickler.found)):
        return None
    return (
        'each would run your script again. Put its work under `if __name__ == "__main__":`, and define its classes '
        "and functions above that line, or in a module if this is a notebook."
    )


class _ScriptDefinitions(pickle.Pickler):
    """Collects the classes and functions that a pickle expects to find in the user's script."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.found: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            self.found.append(value)
        return NotImplemented


@cache
def _can_spawn_with(definitions: tuple[Any, ...]) -> bool:
    trial = multiprocessing.Process(target=len, args=(definitions,), daemon=True)
    os.environ[TRIAL_VARIABLE] = "1"
    try:
        trial.start()
    except (OSError, EOFError):  # A fork server imports the script itself, and dies of it.
        return False
    finally:
        del os.environ[TRIAL_VARIABLE]
    trial.join()
    return trial.exitcode == 0
