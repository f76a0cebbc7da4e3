"""Learning rate, weight decay and EMA momentum, each a pure function of the step."""

import math
from dataclasses import dataclass

from ..settings import TrainingSettings


@dataclass(frozen=True)
class Rates:
    learning_rate: float
    weight_decay: float
    ema_momentum: float


def rates_at(step: int, settings: TrainingSettings) -> Rates:
    """The learning rate, weight decay and EMA momentum at optimiser step `step`, counted from 1."""
    horizon = settings.ipe_scale * settings.max_steps
    final_decay = settings.weight_decay if settings.final_weight_decay is None else settings.final_weight_decay
    ramp = max(1, in_steps(settings.ema_ramp_steps, settings.max_steps)) if settings.ema_ramp_steps else horizon
    return Rates(
        _learning_rate(step, settings),
        _cosine(settings.weight_decay, final_decay, step / horizon),
        _linear(settings.ema_momentum, settings.final_ema_momentum, min(1, (step - 1) / ramp)),
    )


def _learning_rate(step: int, settings: TrainingSettings) -> float:
    cooldown = min(in_steps(settings.cooldown_steps, settings.max_steps), settings.max_steps)
    cooldown_start = settings.max_steps - cooldown
    if step > cooldown_start:
        reached = _before_cooldown(cooldown_start, settings)
        return _linear(reached, settings.final_learning_rate, (step - cooldown_start) / cooldown)
    return _before_cooldown(step, settings)


def _before_cooldown(step: int, settings: TrainingSettings) -> float:
    warmup = in_steps(settings.warmup_steps, settings.max_steps)
    if step < warmup:
        return _linear(settings.start_learning_rate, settings.learning_rate, step / warmup)
    if settings.lr_scheduler_type == "constant":
        return settings.learning_rate
    decay = _cosine if settings.lr_scheduler_type == "cosine" else _linear
    progress = (step - warmup) / max(1, settings.ipe_scale * settings.max_steps - warmup)
    return decay(settings.learning_rate, settings.final_learning_rate, progress)


def in_steps(steps_or_share: float, max_steps: int) -> int:
    return math.ceil(round(steps_or_share * max_steps, 6)) if steps_or_share < 1 else int(steps_or_share)


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return _linear(start, end, (1 - math.cos(math.pi * progress)) / 2)
