"""Correcting a run's length as it goes, so that it ends on time when the machine's speed changes."""

import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# The speed is measured over a quarter of the time that is left, but between these shares of the budget.
SHORTEST_WINDOW, LONGEST_WINDOW = 0.005, 0.04
# An error is left alone if it is under these shares of the budget and of the time that is left, since it may be noise.
BUDGET_TOLERANCE, REMAINDER_TOLERANCE = 0.003, 0.1


@dataclass
class Deadline:
    """Tells a trainer how many steps still fit. Times are in seconds, as `time.monotonic()` counts them."""

    ends_at: float  # for the last evaluation
    budget: float
    most_steps: float
    step_seconds: float  # as last measured
    evaluation_seconds: float
    _window: tuple[int, float] | None = field(default=None, init=False)  # its first step and its start

    def __post_init__(self) -> None:
        self._evaluated_at_speed = self.step_seconds

    @contextmanager
    def evaluating(self, step: int) -> Iterator[None]:
        """Time an evaluation, and keep it out of the steps' time."""
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        if step:  # The first one was rehearsed, and has work of its own.
            self.evaluation_seconds, self._evaluated_at_speed = seconds, self.step_seconds
        if self._window:
            self._window = (self._window[0], self._window[1] + seconds)

    def length(self, step: int, planned: int, eval_steps: int) -> int:
        """The number of steps that the run should have, after `step` of the `planned` ones. It exceeds `step`."""
        now = time.monotonic()
        first, started = self._window = self._window or (step, now)
        left = self.ends_at - now
        window = min(max(left / 4, SHORTEST_WINDOW * self.budget), LONGEST_WINDOW * self.budget)
        if step == first or now - started < window:
            return planned
        self.step_seconds, self._window = (now - started) / (step - first), (step, now)

        evaluation = self.evaluation_seconds * max(1, self.step_seconds / self._evaluated_at_speed)

        def seconds_for(length: int) -> float:
            on_the_way = (length - 1) // eval_steps - (step - 1) // eval_steps if eval_steps else 0
            return (length - step) * self.step_seconds + (on_the_way + 1) * evaluation

        lengths = range(step + 1, int(min(step + max(0, left) / self.step_seconds, self.most_steps)) + 1)
        fitting = step + max(1, bisect_right(lengths, left, key=seconds_for))
        tolerance = BUDGET_TOLERANCE * self.budget + REMAINDER_TOLERANCE * max(0, left - evaluation)
        return fitting if abs(seconds_for(fitting) - seconds_for(planned)) > tolerance else planned
