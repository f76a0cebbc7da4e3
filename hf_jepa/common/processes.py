"""Keeping several processes in agreement."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from .errors import JepaError

Result = TypeVar("Result")


def on_main_process(work: Callable[[], Result]) -> Result:
    """Run `work` on the main process. All processes get its result or its `JepaError`, so none is left waiting."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    result: Any = None
    if state.is_main_process:
        try:
            result = work()
        except JepaError as error:
            result = error
    [result] = broadcast_object_list([result])
    if isinstance(result, JepaError):
        raise result
    return result


def max_over_processes(*numbers: int) -> list[int]:
    """The largest value that any process has for each number, so that all take the same decision."""
    state = PartialState()
    if state.num_processes == 1:
        return list(numbers)
    shared = torch.tensor(numbers, device=state.device)
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
    return shared.tolist()


def leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.collect()  # A dead model's mesh would keep the group's threads running into the interpreter's exit.
        torch.distributed.destroy_process_group()
