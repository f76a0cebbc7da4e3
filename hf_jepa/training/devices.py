"""Setting Accelerate up for a run."""

from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState

from ..errors import UsageError
from .reporting import check_trackers
from .settings import TrainingSettings


def build_accelerator(settings: TrainingSettings) -> Accelerator:
    check_trackers(list(settings.report_to))
    # Accelerate keeps one precision for the life of a process, which would bar a second run in a notebook.
    AcceleratorState._reset_state()
    accelerator = Accelerator(
        mixed_precision=settings.mixed_precision,
        dynamo_backend="inductor" if settings.torch_compile else None,
        log_with=list(settings.report_to) or None,
        project_dir=settings.output_dir,
        # Buffers change only in `after_step`, and there alike on every process.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
    )
    # Set here because the launcher's environment would override the constructor's argument.
    accelerator.gradient_accumulation_steps = settings.gradient_accumulation_steps
    if settings.fp16 and accelerator.device.type == "cpu":
        raise UsageError("fp16 needs a GPU. On a CPU use --bf16, or neither.")
    return accelerator
