"""Work that one process does on behalf of all."""

from collections.abc import Callable
from typing import Any, TypeVar

from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from ..errors import JepaError

Result = TypeVar("Result")


def on_main_process(work: Callable[[], Result]) -> Result:
    """Every process gets the result, or the error, so that none is left waiting for another."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    outcome: Any = None
    if state.is_main_process:
        try:
            outcome = work()
        except JepaError as error:
            outcome = error
    [outcome] = broadcast_object_list([outcome])
    if isinstance(outcome, JepaError):
        raise outcome
    return outcome
