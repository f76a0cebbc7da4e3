"""Turns a signal into a request to save and stop at the next step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from ..common.errors import JepaError
from ..common.machine import STOP_SIGNALS, launcher_command


class Interrupted(JepaError):
    """Raised when a signal such as Ctrl-C or SIGTERM stops a run, after it has saved a checkpoint."""

    def __init__(self, output_dir: str, step: int, signal_number: int) -> None:
        super().__init__(output_dir, step, signal_number)
        self.output_dir = output_dir
        self.step = step
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped at step {self.step}, with a checkpoint in {self.output_dir}."


class StopRequests:
    """Until it is closed, records the signals that would otherwise end the process."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._launcher = os.getppid() if launcher_command() else None
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def signal_number(self) -> int:
        """The number of the signal that asked the run to stop, or 0 if there was none."""
        if self._received:
            return self._received[0]
        # A launcher that is killed passes nothing on, and would leave the run going on unseen.
        return signal.SIGTERM if self._launcher not in (None, os.getppid()) else 0

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.append(number)
        # Abort at the third, not the second: one Ctrl-C arrives twice under the launcher of several processes.
        if self._received.count(signal.SIGINT) >= 3:
            raise KeyboardInterrupt
