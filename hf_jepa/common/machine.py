"""The cores, memory and device that this process may use, and its peak memory use."""

import ctypes
import math
import os
import platform
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@dataclass(frozen=True)
class Machine:
    """The hardware as one training process sees it."""

    device: str  # "cpu", "cuda", "mps", ...
    name: str
    cores: int  # this process's share
    memory: int  # bytes on the device
    processes: int = 1
    fast_bf16: bool = False
    neighbours: int = 1  # the run's processes on this machine

    @classmethod
    def detect(cls, device: torch.device, processes: int) -> "Machine":
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cores = max(1, _usable_cores() // neighbours)
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return cls("cuda", card.name, cores, card.total_memory, processes, fast_bf16, neighbours)
        memory = psutil.virtual_memory().total // neighbours
        return cls(device.type, device.type.upper(), cores, memory, processes, neighbours=neighbours)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        # A container sees every core of its host but is throttled to a quota.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def asked_threads() -> int | None:
    """The user's OMP_NUM_THREADS, or None. A 1 under `accelerate launch` is ignored: the launcher sets it unasked."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ
    return int(asked) if asked.isdigit() and int(asked) > (1 if launched else 0) else None


def launcher_command() -> list[str] | None:
    """The `accelerate launch` command line that started this process, if one did."""
    try:
        words = psutil.Process(os.getppid()).cmdline()
    except psutil.Error:
        return None
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ and any(word.endswith("launch") for word in words[:4])
    return words if launched else None


def peak_memory(device: torch.device) -> int:
    """This process's peak memory use on `device`, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def keep_freed_memory() -> None:
    """Stop glibc from handing large tensors back to the system, only to fault them in again a step later."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
