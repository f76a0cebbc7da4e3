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
    length, position = settings.planned_lengths[0][1], _on_the_first_plan(step, settings.planned_lengths)
    horizon = settings.ipe_scale * length
    final_decay = settings.weight_decay if settings.final_weight_decay is None else settings.final_weight_decay
    ramp = max(1, in_steps(settings.ema_ramp_steps, length)) if settings.ema_ramp_steps else horizon
    return Rates(
        _learning_rate(position, length, settings),
        _cosine(settings.weight_decay, final_decay, position / horizon),
        _linear(settings.ema_momentum, settings.final_ema_momentum, min(1, (position - 1) / ramp)),
    )


def _on_the_first_plan(step: int, lengths: list[tuple[int, int]]) -> float:
    """Where `step` falls in the length that was planned first. Each change spreads the rest over the steps left."""
    (_, first), *changes = lengths
    position, reached, pace = 0.0, 0, 1.0
    for start, length in changes:
        if start < step:
            position, reached = position + pace * (start - reached), start
            pace = (first - position) / (length - start)
    return min(first, position + pace * (step - reached))


def _learning_rate(step: float, length: int, settings: TrainingSettings) -> float:
    cooldown = min(in_steps(settings.cooldown_steps, length), length)
    cooldown_start = length - cooldown
    if step > cooldown_start:
        reached = _before_cooldown(cooldown_start, length, settings)
        return _linear(reached, settings.final_learning_rate, (step - cooldown_start) / cooldown)
    return _before_cooldown(step, length, settings)


def _before_cooldown(step: float, length: int, settings: TrainingSettings) -> float:
    warmup = in_steps(settings.warmup_steps, length)
    if step < warmup:
        return _linear(settings.start_learning_rate, settings.learning_rate, step / warmup)
    if settings.lr_scheduler_type == "constant":
        return settings.learning_rate
    decay = _cosine if settings.lr_scheduler_type == "cosine" else _linear
    progress = (step - warmup) / max(1, settings.ipe_scale * length - warmup)
    return decay(settings.learning_rate, settings.final_learning_rate, progress)


def in_steps(steps_or_share: float, max_steps: int) -> int:
    return math.ceil(round(steps_or_share * max_steps, 6)) if steps_or_share < 1 else int(steps_or_share)


def _linear(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return _linear(start, end, (1 - math.cos(math.pi * progress)) / 2)
