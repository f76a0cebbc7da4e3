"""Messages and progress bars, printed by the main process only."""

import math
import os
import sys
from typing import Any

from accelerate import PartialState
from tqdm.auto import tqdm

SECONDS_BETWEEN_BARS_IN_A_FILE = 15


class _Console:
    """Standard output that survives a broken pipe: Ctrl-C also ends a `tee`, and the run must still save."""

    def write(self, text: str) -> None:
        encoding = sys.stdout.encoding or "utf-8"  # File names need not be valid in it.
        try:
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stdout, name)


CONSOLE: Any = _Console()


def say(text: str) -> None:
    """Print once, however many processes there are, and above the progress bar."""
    if PartialState().is_main_process:
        tqdm.write(text, file=CONSOLE)


def progress_bar(iterable: Any = None, *, disable: bool = False, **options: Any) -> tqdm:
    """A tqdm bar on standard output, because `accelerate launch` pipes standard error and so hides the terminal."""
    return tqdm(
        iterable,
        file=CONSOLE,
        dynamic_ncols=True,
        mininterval=0.2 if sys.stdout.isatty() else SECONDS_BETWEEN_BARS_IN_A_FILE,
        maxinterval=math.inf,
        disable=disable or not PartialState().is_main_process,
        **options,
    )
