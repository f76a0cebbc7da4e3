"""The training loop."""

import itertools
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import asdict

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ..data.draws import Purpose, generator
from ..data.image_set import ImageSet
from ..data.loading import Batch, load_batches
from ..data.order import BatchLayout
from ..errors import JepaError
from ..machine import peak_memory
from .averages import Averages, mean_over_processes
from .devices import build_accelerator
from .ema import update_ema
from .objective import Clock, Objective
from .optimizer import build_optimizer, gradient_norm, set_rates
from .reporting import Reporter
from .schedules import Rates, rates_at
from .settings import TrainingSettings

Scores = dict[str, float]

# fp16 needs up to 16 skipped steps to find its loss scale.
MOST_SKIPS_IN_A_ROW = 20


class Trainer:
    """Trains any `Objective`: precision, accumulation, clipping, schedules, EMA and logging.

    `evaluate` is called on every process at step 0, every `eval_steps` and at the end.
    """

    def __init__(
        self,
        objective: Objective,
        images: ImageSet,
        settings: TrainingSettings,
        evaluate: Callable[[], Scores] | None = None,
    ) -> None:
        self.objective = objective
        self.images = images
        self.settings = settings
        self.evaluate = evaluate
        self.accelerator = build_accelerator(settings)
        self.layout = BatchLayout(
            settings.per_device_train_batch_size,
            settings.gradient_accumulation_steps,
            self.accelerator.num_processes,
            self.accelerator.process_index,
        )
        groups = objective.parameter_groups()
        self.learning_rate_factors = [group.learning_rate_factor for group in groups]
        optimizer = build_optimizer(groups, settings, self.accelerator.device)
        self.model, self.optimizer = self.accelerator.prepare(objective, optimizer)

        self.step = 0
        self.skipped_steps = 0
        self.skips_in_a_row = 0
        self.unlogged = Averages()
        self.scores: dict[int, Scores] = {}

    def train(self) -> None:
        settings = self.settings
        with closing(Reporter(self.accelerator, settings)) as reporter, closing(self._batches()) as batches:
            self._evaluate(reporter)
            while self.step < settings.max_steps:
                self.step += 1
                rates = rates_at(self.step, settings)
                applied = self._take_step(batches, Clock(self.step, settings.max_steps), rates)
                self._count_skips(applied)
                reporter.advance()
                if self._is_due(settings.logging_steps):
                    self._log(reporter, rates)
                if self._is_due(settings.eval_steps):
                    self._evaluate(reporter)

    def rehearse(self, seconds: float) -> float:
        """Take steps that change nothing for about `seconds`, and return how long one takes."""
        buffers = [buffer.clone() for buffer in self.objective.buffers()]
        scaler = self.accelerator.scaler
        scaler_state = scaler and scaler.state_dict()
        standstill = Rates(learning_rate=0.0, weight_decay=0.0, ema_momentum=1.0)
        # The first step pays for start-up and compilation. Later ones may find their batches waiting.
        durations = []
        with closing(self._batches()) as batches:
            for step in itertools.count(1):
                started = time.perf_counter()
                self._take_step(batches, Clock(step, max(step, self.settings.max_steps)), standstill)
                duration = torch.tensor(time.perf_counter() - started)
                durations.append(float(mean_over_processes({"": duration}, self.accelerator)[""]))
                if step > 1 and sum(durations[1:]) >= seconds:
                    break

        for buffer, saved in zip(self.objective.buffers(), buffers, strict=True):
            buffer.copy_(saved)
        if scaler:
            scaler.load_state_dict(scaler_state)
        self.optimizer.state.clear()
        self.unlogged = Averages()
        settled = durations[max(1, len(durations) // 3) :]
        return sum(settled) / len(settled)

    def _batches(self) -> Generator[Batch, None, None]:
        return load_batches(
            self.images,
            self.objective.batch_builder(),
            self.layout,
            seed=self.settings.seed,
            steps_done=self.step,
            workers=self.settings.dataloader_num_workers,
            pin_memory=self.accelerator.device.type == "cuda",
        )

    def _take_step(self, batches: Iterator[Batch], clock: Clock, rates: Rates) -> bool:
        """One optimiser step over one global batch. Returns whether it was applied."""
        started = time.perf_counter()
        self.model.train()
        for _, average in self.objective.ema_pairs():
            average.eval()
        metrics, statistics, waited = self._accumulate_gradients(batches, clock)

        self.accelerator.unscale_gradients()
        norm = metrics["grad_norm"] = gradient_norm(self.objective.parameters())
        for name, layer in self.objective.watched_layers().items():
            metrics[f"grad_norm_{name}"] = gradient_norm(layer.parameters())

        applied = bool(metrics["loss"].isfinite() & norm.isfinite())
        if applied:
            self._update(norm, statistics, clock, rates)
            self.unlogged.add(metrics)
        elif self.accelerator.scaler:
            self.accelerator.scaler.update()  # lowers the loss scale
        self.optimizer.zero_grad()
        self.unlogged.add({"step_seconds": time.perf_counter() - started, "data_wait_seconds": waited})
        return applied

    def _accumulate_gradients(
        self, batches: Iterator[Batch], clock: Clock
    ) -> tuple[dict[str, Tensor], dict[str, Tensor], float]:
        """Returns the global batch's metrics and statistics, and the seconds spent waiting for data."""
        metrics, statistics, waited = Averages(), Averages(), 0.0
        # Seeding each step makes dropout and sampled noise repeatable with no generator state to keep.
        keys = (clock.step, self.layout.rank)
        torch.manual_seed(generator(self.settings.seed, Purpose.TORCH, *keys).integers(2**63))
        for passes_left in reversed(range(self.layout.accumulation)):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            with self.accelerator.no_sync(self.model) if passes_left else nullcontext():
                loss = self.model(send_to_device(batch, self.accelerator.device, non_blocking=True), clock)
                self.accelerator.backward(loss.value)
            metrics.add({"loss": loss.value, **loss.metrics})
            statistics.add(loss.statistics)
        return (
            mean_over_processes(metrics.means(), self.accelerator),
            mean_over_processes(statistics.means(), self.accelerator),
            waited,
        )

    def _update(self, norm: Tensor, statistics: dict[str, Tensor], clock: Clock, rates: Rates) -> None:
        if self.settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.objective.parameters(), self.settings.max_grad_norm, norm)
        set_rates(self.optimizer, [factor(clock) for factor in self.learning_rate_factors], rates)
        self.optimizer.step()
        for model, average in self.objective.ema_pairs():
            update_ema(model, average, rates.ema_momentum)
        self.objective.after_step(statistics, clock)

    def _count_skips(self, applied: bool) -> None:
        self.skipped_steps += not applied
        self.skips_in_a_row = 0 if applied else self.skips_in_a_row + 1
        if self.skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise JepaError(
                f"The loss or its gradient was not finite in the {self.skips_in_a_row} steps up to step "
                f"{self.step}. Lower --learning_rate, or use --bf16 in place of --fp16."
            )

    def _is_due(self, interval: int) -> bool:
        return self.step == self.settings.max_steps or (interval > 0 and self.step % interval == 0)

    def _log(self, reporter: Reporter, rates: Rates) -> None:
        means = {name: float(mean) for name, mean in self.unlogged.means().items()}
        self.unlogged = Averages()
        line = {
            "epoch": self.step * self.layout.global_batch / len(self.images),
            **means,
            **asdict(rates),
            "skipped_steps": self.skipped_steps,
            "images_per_second": self.layout.global_batch / means["step_seconds"],
            "peak_memory_gb": peak_memory(self.accelerator.device) / 1e9,
        }
        reporter.log(self.step, line)

    def _evaluate(self, reporter: Reporter) -> None:
        if self.evaluate is None:
            return
        self.model.eval()
        scores = self.scores[self.step] = self.evaluate()
        reporter.log(self.step, scores)
        reporter.say(f"Step {self.step}: " + ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))
