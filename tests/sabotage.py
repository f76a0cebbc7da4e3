"""Faults that a process arranges for itself before it trains."""

import os
import resource
import signal
from pathlib import Path

import psutil

from hf_jepa.pretrained import export
from hf_jepa.training.checkpoints import files
from hf_jepa.training.loop import TrainingLoop


def at_step(step, action, *arguments):
    """Between the backward pass and the update."""
    accumulate = TrainingLoop._accumulate_gradients

    def accumulate_then_act(self, batches, clock):
        result = accumulate(self, batches, clock)
        if clock.step == step:
            action(*arguments)
        return result

    TrainingLoop._accumulate_gradients = accumulate_then_act


def _before_call(owner, name, calls_to_spare, action):
    original, calls = getattr(owner, name), []

    def act_first(*arguments, **options):
        calls.append(None)
        if len(calls) > calls_to_spare:
            action(*arguments)
        return original(*arguments, **options)

    setattr(owner, name, act_first)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _tear_file_and_die(tensors, path):
    Path(path).write_bytes(b"half a file")
    die()


def _half_delete_and_die(folder):
    if Path(folder).exists():
        next(Path(folder).iterdir()).unlink()
        die()


def kill(moment, count):
    """SIGKILL for the trainer alone, so that its workers live on for a while."""
    if moment == "step":
        _before_call(TrainingLoop, "_update", count, die)
    elif moment == "writing":
        _before_call(files, "save_file", count, _tear_file_and_die)
    elif moment == "publishing":
        _before_call(files, "publish", count % 2, die)
    elif moment == "rotating":
        _before_call(files.shutil, "rmtree", 1, _half_delete_and_die)
    elif moment == "exporting":
        _before_call(export, "export_processor", 0, die)


def signal_group(number):
    os.killpg(0, number)


def fill_disk(size):
    """From now on the system refuses to let a file grow past `size`."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def cap_memory(spare):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + spare,) * 2)
