"""Setting Accelerate up for a run, and refusing the modes that would not train correctly."""

import atexit
import math
import os
import warnings
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import TorchDynamoPlugin, parse_flag_from_env, recursively_apply, send_to_device

from ..common.errors import UsageError
from ..common.processes import leave_process_group
from ..common.spawning import exit_if_rerunning_the_script
from .reporting import check_trackers
from .settings import TrainingSettings

# The other processes wait this long while the main process downloads a data set or a checkpoint.
PATIENCE = timedelta(hours=2)
LARGEST_GLOBAL_BATCH = 2**22

# Keyed by the variables that `accelerate launch` sets. They are read first, because some modes fail on import.
UNSUPPORTED = {
    ("ACCELERATE_USE_DEEPSPEED", "true"): "DeepSpeed",
    ("ACCELERATE_USE_MEGATRON_LM", "true"): "Megatron-LM",
    ("ACCELERATE_USE_PARALLELISM_CONFIG", "true"): "Tensor and context parallelism",
    ("ACCELERATE_MIXED_PRECISION", "fp8"): "fp8",
    ("FSDP_OFFLOAD_PARAMS", "true"): "fsdp_offload_params",
    ("FSDP_AUTO_WRAP_POLICY", "size_based_wrap"): "SIZE_BASED_WRAP",
    ("FSDP_ACTIVATION_CHECKPOINTING", "true"): "fsdp_activation_checkpointing (pass --gradient_checkpointing)",
}
PROCESS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def join_processes() -> PartialState:
    exit_if_rerunning_the_script()
    for (variable, value), mode in UNSUPPORTED.items():
        if os.environ.get(variable, "").lower() == value:
            raise UsageError(f"{mode} is not supported. Launch with DDP or FSDP2, as in recipes/accelerate/.")
    if wants_fsdp() and os.environ.get("FSDP_VERSION") != "2":
        raise UsageError("FSDP1 is not supported. Launch with --fsdp_version 2.")

    atexit.unregister(leave_process_group)
    atexit.register(leave_process_group)  # A process that exits with its group still open can abort.
    state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=PATIENCE)
    if state.distributed_type == DistributedType.XLA:
        raise UsageError("TPUs are not supported.")
    started = next((int(os.environ[name]) for name in PROCESS_COUNTS if os.environ.get(name, "").isdigit()), 1)
    if started > 1 and state.num_processes == 1:
        raise UsageError(
            f"{started} processes were started, but each believes that it is alone. Start them with `accelerate "
            "launch`, and without GPUs set ACCELERATE_USE_CPU=true. For separate runs, set WORLD_SIZE=1."
        )
    return state


def build_accelerator(settings: TrainingSettings) -> Accelerator:
    state = join_processes()
    check_trackers(list(settings.report_to))
    if settings.fp16 and state.device.type == "cpu":
        raise UsageError("fp16 needs a GPU. On a CPU use --bf16, or neither.")
    _check_batch(settings, state.num_processes)
    if settings.uses_cuda_graphs and settings.gradient_accumulation_steps > 1:
        raise UsageError(
            f"torch_compile_mode {settings.torch_compile_mode} replays CUDA graphs, in which a pass would overwrite "
            "the gradients of the one before. Use max-autotune-no-cudagraphs, or --gradient_accumulation_steps 1."
        )
    compiler = TorchDynamoPlugin(backend="inductor", mode=settings.torch_compile_mode)
    # Accelerate keeps one precision for the life of a process, which would bar a second run in a notebook.
    AcceleratorState._reset_state()
    # Accelerate cannot yet pass the argument that replaces `broadcast_buffers`.
    warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
    accelerator = Accelerator(
        mixed_precision=settings.mixed_precision,
        dynamo_plugin=compiler if settings.compiles else None,
        log_with=list(settings.report_to) or None,
        project_dir=settings.output_dir,
        # Buffers change only in `after_step`, and there alike on every process.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
    )
    # Set here because the launcher's environment would override the constructor's argument.
    accelerator.gradient_accumulation_steps = settings.gradient_accumulation_steps
    if accelerator.is_fsdp2:
        plugin = accelerator.state.fsdp_plugin
        plugin.mixed_precision_policy = None  # Autocast alone does the casting, so the numbers are DDP's.
        plugin.cpu_ram_efficient_loading = False  # Every process has built the same weights.
    elif wants_fsdp():
        raise UsageError("FSDP2 needs several GPUs; here Accelerate would silently not shard. Launch without it.")
    return accelerator


def _check_batch(settings: TrainingSettings, processes: int) -> None:
    """Refuse a step that would never end. Accumulation takes no memory, so nothing else would stop it."""
    factors = {key: getattr(settings, key) for key in ("per_device_train_batch_size", "gradient_accumulation_steps")}
    if (samples := processes * math.prod(factors.values())) > LARGEST_GLOBAL_BATCH:
        key = max(factors, key=factors.__getitem__)
        raise UsageError(
            f"{key} {factors[key]:,} is too large: one step would take {samples:,} samples, and the limit is "
            f"{LARGEST_GLOBAL_BATCH:,}. Lower --{key}."
        )


def seconds_between_checks(device: torch.device) -> float:
    """Seconds between checks for signals and skipped steps. On a GPU each check synchronises, which idles it."""
    return 0.0 if device.type == "cpu" else 1.0


def prefetch_to_device(batch: Any, device: torch.device) -> Any:
    """Copy `batch` to `device`. On a GPU the copy has its own CUDA stream, so it overlaps the previous pass."""
    if device.type == "mps":
        batch = recursively_apply(_without_float64, batch)
    if device.type != "cuda":
        return send_to_device(batch, device)
    computing, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        batch = send_to_device(batch, device, non_blocking=True)
    computing.wait_stream(copying)
    recursively_apply(lambda tensor: tensor.record_stream(computing), batch)  # or the next copy might reuse it
    return batch


def _without_float64(tensor: torch.Tensor) -> torch.Tensor:
    """An Apple GPU has no float64, which is what a batch builder gets from NumPy and `Draws`."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def wants_fsdp() -> bool:
    return os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
