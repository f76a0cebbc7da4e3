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

from .errors import UsageError

LEAST_WORKER_BYTES = 20e6  # what even a forked worker does not share with its parent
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
    all_memory: int | None = None  # bytes of host memory, swap and device; unknown for a machine that is only described
    host_memory: float = math.inf  # this process's share, in bytes

    @property
    def has_gpu(self) -> bool:
        """Whether it has a CUDA GPU. A laptop's shared-memory GPU gets the CPU's small defaults."""
        return self.device == "cuda"

    @classmethod
    def detect(cls, device: torch.device, processes: int) -> "Machine":
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        cores = max(1, _usable_cores() // neighbours)
        own = _usable_memory() // neighbours
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            fast_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            all_memory = _host_memory() + card.total_memory
            return cls("cuda", card.name, cores, card.total_memory, processes, fast_bf16, neighbours, all_memory, own)
        fast_bf16 = device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
        return cls(device.type, device.type.upper(), cores, own, processes, fast_bf16, neighbours, _host_memory(), own)


def _usable_memory() -> int:
    memory = psutil.virtual_memory().total
    try:  # A container sees all of its host's memory, but is killed at its own limit.
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return memory


def _host_memory() -> int:
    """Bytes of memory and swap. macOS adds swap as it is needed, so there the memory counts four times."""
    memory = psutil.virtual_memory().total
    return 4 * memory if sys.platform == "darwin" else memory + psutil.swap_memory().total


def check_workers(count: int, key: str) -> None:
    """Refuse a number of loader workers that cannot fit in memory. `key` is the setting that asked for them."""
    if count and count * LEAST_WORKER_BYTES > _host_memory():
        raise UsageError(
            f"{key} {count:,} is too large for this machine: the workers would take at least "
            f"{count * LEAST_WORKER_BYTES / 1e9:,.0f} GB. Lower --{key} to the number of cores, {_usable_cores()}."
        )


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


def asked_precision() -> str | None:
    """The mixed precision that the user asked Accelerate for: "no", "bf16", "fp16" or None.

    The launcher and its config files say "no" unasked, so from them only the flag `--mixed_precision no` counts.
    """
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if precision != "no" or (words := launcher_command()) is None:
        return precision
    from accelerate.commands.launch import launch_command_parser

    start = next(index for index, word in enumerate(words) if word.endswith("launch")) + 1
    return launch_command_parser().parse_known_args(words[start:])[0].mixed_precision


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
        trim_threshold, mmap_threshold, largest_fast_block = -1, -3, 1  # from malloc.h
        # Freed "fast" blocks are not merged, so they would keep the gaps around them too small for larger tensors.
        for option, size in ((trim_threshold, 1 << 30), (mmap_threshold, 1 << 30), (largest_fast_block, 0)):
            ctypes.CDLL(None).mallopt(option, size)
