"""Turns a signal into a request to save and stop at the next step."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from ..common.errors import JepaError
from ..common.machine import STOP_SIGNALS, launcher_command


class Interrupted(JepaError):
    """The run saved a checkpoint and stopped."""

    def __init__(self, output_dir: str, step: int, signal_number: int) -> None:
        super().__init__(output_dir, step, signal_number)
        self.output_dir = output_dir
        self.step = step
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return f"Stopped at step {self.step}, with a checkpoint in {self.output_dir}."


class StopRequests:
    """While open, notes the signals that would otherwise end the process."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._launcher = os.getppid() if launcher_command() else None
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def signal_number(self) -> int:
        """0 unless the run should stop."""
        if self._received:
            return self._received[0]
        # A launcher that is killed passes nothing on, and would leave the run going on unseen.
        return signal.SIGTERM if self._launcher not in (None, os.getppid()) else 0

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._received.append(number)
        # Not at the second, because one Ctrl-C arrives twice under the launcher of several processes.
        if self._received.count(signal.SIGINT) >= 3:
            raise KeyboardInterrupt
