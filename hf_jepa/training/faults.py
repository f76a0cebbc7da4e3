"""Turning a run's failures into messages that name the setting to change."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..common.errors import JepaError, disk_full_cause, first_line
from .settings import TrainingSettings

OUT_OF_MEMORY = ["can't allocate memory", "not enough memory", "out of memory", "bad_alloc"]
WORKER_TROUBLE = ["DataLoader worker (pid", "shared memory"]
KEPT = "Finished checkpoints are intact: go on with --resume_from_checkpoint auto."


@contextmanager
def explained_faults(settings: TrainingSettings) -> Iterator[None]:
    try:
        yield
    except JepaError:
        raise
    except Exception as error:
        if explanation := _explain(error, settings):
            raise JepaError(f"{explanation} {KEPT}") from error
        raise


def _explain(error: Exception, settings: TrainingSettings) -> str | None:
    text = str(error)
    if any(words in text for words in WORKER_TROUBLE):
        return f"A loader worker failed ({first_line(error)}). If memory ran out, lower --dataloader_num_workers."
    if cause := disk_full_cause(error):
        return (
            f"The disk is full: writing to {settings.output_dir} failed ({cause}). "
            "Free some space, lower --save_total_limit, or move the run and change --output_dir."
        )
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(words in text for words in OUT_OF_MEMORY):
        batch, passes = settings.per_device_train_batch_size, settings.gradient_accumulation_steps
        remedies = []
        if batch > 1:
            factor = next(factor for factor in range(2, batch + 1) if batch % factor == 0)
            remedies.append(
                f"--per_device_train_batch_size {batch // factor} --gradient_accumulation_steps {passes * factor}"
            )
        if not settings.gradient_checkpointing:
            remedies.append("--gradient_checkpointing")
        return f"Out of memory. Try {', or '.join([*remedies, 'a smaller --model.size'])}."
    return None


def divergence(part: str, first_step: int, last_step: int, settings: TrainingSettings) -> JepaError:
    if first_step == 1:  # No weight has changed yet, so the learning rate is not the cause.
        other_precision = ", or pass --fp16 false" if settings.fp16 else ""
        return JepaError(
            f"Training could not start: {part} was not finite in every step from 1 to {last_step}, before any weight "
            f"had changed. Check the images' values, data.image_std and the loss{other_precision}."
        )
    remedies = ["a lower --learning_rate", "--fp16 false" if settings.fp16 else "--max_grad_norm 1"]
    return JepaError(
        f"Training diverged: {part} was not finite in every step from {first_step} to {last_step}. None of them was "
        f"applied. Check the data for NaN, or start a run with {' or '.join(remedies)}."
    )
