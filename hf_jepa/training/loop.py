"""The training loop."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict

import torch
from torch import Tensor, nn

from ..common.batch_norm import shared_batch_norms
from ..common.fast_linear import use_fast_linears
from ..common.machine import peak_memory
from ..common.processes import max_over_processes, on_main_process
from ..data.loading import Batch, BatchLayout, TrainingData
from ..data.rng import Purpose, generator
from .checkpoints import tensors
from .checkpoints.files import Checkpoint
from .checkpoints.store import CheckpointStore
from .contract import RESERVED_METRICS, check_loss, check_objective
from .deadline import Deadline
from .devices import build_accelerator, prefetch_to_device, seconds_between_checks
from .faults import explained_faults
from .interruption import Interrupted, StopRequests
from .loader_state import count_unreadable, gather_bookmarks, report_unreadable
from .objective import Clock, Objective, tune_layers
from .optim.ema import CastWeights, share_frozen_weights, update_ema
from .optim.optimizer import build_optimizer, gradient_norms, set_rates, step_if
from .optim.schedules import Rates, rates_at
from .progress import Averages, Progress, Scores, as_numbers, mean_over_processes
from .reporting import Reporter
from .settings import TrainingSettings
from .sharding import reshard
from .step_result import StepResult, record_steps


class TrainingLoop:
    """Trains any `Objective`: precision, accumulation, clipping, schedules, EMA, checkpoints and logging.

    `evaluate` is called on every process at step 0, every `eval_steps` and at the end.
    """

    def __init__(
        self,
        objective: Objective,
        data: TrainingData,
        settings: TrainingSettings,
        store: CheckpointStore,
        checkpoint: Checkpoint | None,
        evaluate: Callable[[], Scores] | None,
    ) -> None:
        self.data, self.store = data, store
        self.objective = objective
        self.settings = settings
        self.evaluate = evaluate
        self.accelerator = build_accelerator(settings)
        self.layout = BatchLayout(
            settings.per_device_train_batch_size,
            settings.gradient_accumulation_steps,
            self.accelerator.num_processes,
            self.accelerator.process_index,
        )

        if self.accelerator.device.type == "cpu":
            use_fast_linears(objective)
        tune_layers(objective, settings, self.accelerator.device.type)
        self.groups = objective.parameter_groups()
        check_objective(objective, self.groups)
        optimizer = build_optimizer(self.groups, settings, self.accelerator.device)
        self.model, self.optimizer = self.accelerator.prepare(objective, optimizer)
        self.trained = {name: weight for name, weight in objective.named_parameters() if weight.requires_grad}
        self.batch_norms = {f"{name}/moments": norm for name, norm in shared_batch_norms(objective).items()}
        for pair in objective.ema_pairs():
            share_frozen_weights(*pair)
        self.cast_averages = CastWeights.for_run([average for _, average in objective.ema_pairs()], self.accelerator)

        self.progress = Progress()
        self.history = b""  # the log so far, from a checkpoint or an earlier `train`
        self.saved_at = 0.0
        self.deadline: Deadline | None = None  # It changes `max_steps` on the way, and `length_history` records that.
        if checkpoint:
            self._restore(checkpoint)

    def train(self) -> None:
        """Train to `max_steps`. On SIGTERM, SIGUSR1 or Ctrl-C, save a checkpoint and raise `Interrupted`."""
        settings, progress, store = self.settings, self.progress, self.store
        with (
            explained_faults(settings),
            closing(StopRequests()) as stop_requests,
            closing(store),
            self._reporting() as reporter,
            closing(self._batches()) as batches,
        ):
            on_main_process(lambda: store.begin_after(progress.step))
            report_unreadable(self.data, settings.output_dir)
            self.saved_at = time.monotonic()
            self._enter_training_mode()
            self._evaluate_if_due(reporter)
            steps_at_once = 1
            while progress.step < settings.max_steps:
                step_seconds = record_steps(self._take_steps(batches, steps_at_once, reporter), progress, settings)
                progress.evaluation_due = self._is_due(settings.eval_steps)
                stop_signal, save, unreadable, milliseconds, length = max_over_processes(
                    stop_requests.signal_number(),
                    self._should_save(store),
                    len(self.data.newly_unreadable),
                    math.ceil(1000 * step_seconds),
                    self._wanted_length(),
                )
                if length != settings.max_steps:
                    settings.change_length(progress.step, length)
                    on_main_process(store.describe_again)
                    reporter.bar.total = length
                steps_at_once = max(1, int(1000 * seconds_between_checks(self.accelerator.device) / milliseconds))
                if unreadable:
                    count_unreadable(self.data, progress.step * self.layout.global_batch, settings.output_dir)
                if self._is_due(settings.logging_steps):
                    self._log(reporter)

                # Save first: evaluation may outlast a preemption's grace period, and a resumed run makes up for it.
                if stop_signal or save:
                    self._save(store, reporter)
                if stop_signal:
                    on_main_process(store.wait)
                    on_main_process(store.close)  # together, or the launcher would kill an upload when the others exit
                    raise Interrupted(settings.output_dir, progress.step, stop_signal)
                self._evaluate_if_due(reporter)
            on_main_process(store.wait)

    def _restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint. The data position follows from the step; bookmarks only save re-reading a stream."""
        tensors.restore_weights(self.objective, checkpoint.weights)
        tensors.restore_optimizer_state(self.optimizer, self.objective, checkpoint.optimizer)
        self.progress = Progress.from_json(checkpoint.progress["counters"])
        self.history = checkpoint.metrics
        self.data.sampler.bookmarks.update(checkpoint.progress["bookmarks"])
        self.data.unreadable.reasons |= checkpoint.unreadable
        if self.accelerator.scaler and checkpoint.progress["loss_scale"]:
            self.accelerator.scaler.load_state_dict(checkpoint.progress["loss_scale"])

    def can_start(self) -> bool:
        """Whether the loss of the first batch is finite. Only for a new run."""
        with closing(self._batches()) as batches:
            self._enter_training_mode()
            metrics, _, _ = self._accumulate_gradients(batches, Clock(1, max(1, self.settings.max_steps)))
        self.optimizer.zero_grad()
        self.data.sampler.bookmarks.clear()
        return bool(metrics["loss"].isfinite())

    def time_steps(self, seconds: float) -> float:
        """Time dry-run steps for about `seconds`, and return the seconds per step. Only for a new run."""
        buffers = [buffer.clone() for buffer in self.objective.buffers()]
        scaler = self.accelerator.scaler
        scaler_state = scaler and scaler.state_dict()
        standstill = Rates(learning_rate=0.0, weight_decay=0.0, ema_momentum=1.0)
        # The first steps pay for start-up and compilation. Later ones may find their batches waiting.
        warm_up, durations = 3 if self.settings.uses_cuda_graphs else 1, []
        with explained_faults(self.settings), closing(self._batches()) as batches:
            self._enter_training_mode()
            for step in itertools.count(1):
                started = time.perf_counter()
                self._take_step(batches, Clock(step, max(step, self.settings.max_steps)), standstill).applied.cpu()
                duration = torch.tensor(time.perf_counter() - started)
                durations.append(float(mean_over_processes({"": duration}, self.accelerator)[""]))
                if step > warm_up and sum(durations[warm_up:]) >= seconds:
                    break

        for buffer, saved in zip(self.objective.buffers(), buffers, strict=True):
            buffer.copy_(saved)
        if scaler:
            scaler.load_state_dict(scaler_state)
        self.optimizer.state.clear()
        self.data.sampler.bookmarks.clear()
        settled = durations[max(warm_up, len(durations) // 3) :]
        return sum(settled) / len(settled)

    @contextmanager
    def _reporting(self) -> Iterator[Reporter]:
        progress = self.progress
        reporter = Reporter(self.accelerator, self.settings, progress.run_id, progress.step, self.history)
        with closing(reporter):
            try:
                yield reporter
            finally:
                with suppress(OSError):  # which must not hide the fault that ended the run
                    self.history = reporter.history()

    def _batches(self) -> Generator[Batch, None, None]:
        return self.data.batches(
            self.objective.batch_builder(),
            self.layout,
            seed=self.settings.seed,
            steps_done=self.progress.step,
            workers=self.settings.dataloader_num_workers,
            pin_memory=self.accelerator.device.type == "cuda",
        )

    def _enter_training_mode(self) -> None:
        self.model.train()
        for _, average in self.objective.ema_pairs():
            average.eval()

    def _take_steps(self, batches: Iterator[Batch], most: int, reporter: Reporter) -> list[StepResult]:
        """Take up to `most` steps, stopping early when logging, evaluation or a checkpoint is due."""
        settings, progress = self.settings, self.progress
        intervals = (settings.logging_steps, settings.eval_steps, settings.save_steps, settings.milestone_steps)
        results = []
        for _ in range(most):
            progress.step += 1
            clock = Clock(progress.step, settings.length_at(progress.step))
            results.append(self._take_step(batches, clock, rates_at(progress.step, settings)))
            reporter.advance()
            if any(map(self._is_due, intervals)):
                break
        return results

    def _take_step(self, batches: Iterator[Batch], clock: Clock, rates: Rates) -> StepResult:
        """One optimiser step over one global batch. Nothing in it waits for the device."""
        started = time.perf_counter()
        with self.cast_averages:
            metrics, statistics, waited = self._accumulate_gradients(batches, clock)

        self.accelerator.unscale_gradients()
        names, norms = gradient_norms(self.trained.items())
        norm = metrics["grad_norm"] = norms.norm()
        for name, layer in self.objective.watched_layers().items():
            metrics[f"grad_norm_{name}"] = gradient_norms(layer.named_parameters())[1].norm()

        applied = metrics["loss"].isfinite() & norm.isfinite()
        self._update(applied, norm, statistics, clock, rates)
        self.optimizer.zero_grad()
        return StepResult(clock.step, applied, metrics, (names, norms), time.perf_counter() - started, waited)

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
            # Under FSDP2, delaying the gradient sync would keep whole gradients on every device.
            exchange = not passes_left or self.accelerator.is_fsdp2
            with nullcontext() if exchange else self.accelerator.no_sync(self.model):
                with self.accelerator.autocast():
                    loss = self.model(prefetch_to_device(batch, self.accelerator.device), clock)
                check_loss(loss)
                self.accelerator.backward(loss.value)
            metrics.add({"loss": loss.value, **loss.metrics})
            moments = {name: norm.take_moments() for name, norm in self.batch_norms.items()}
            statistics.add({**loss.statistics, **{name: each for name, each in moments.items() if each is not None}})
        if self.accelerator.is_fsdp2:
            reshard(self.objective)
        return (
            mean_over_processes(metrics.means(), self.accelerator),
            mean_over_processes(statistics.means(), self.accelerator),
            waited,
        )

    def _update(self, applied: Tensor, norm: Tensor, statistics: dict[str, Tensor], clock: Clock, rates: Rates) -> None:
        """Update weights, EMA and buffers if `applied`. Otherwise only the loss scale changes."""
        if self.settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.trained.values(), self.settings.max_grad_norm, norm)
        set_rates(self.optimizer, [group.factor_at(clock) for group in self.groups], rates)
        step_if(applied, self.optimizer.optimizer)
        if self.accelerator.scaler:
            self.accelerator.scaler.update()
        before = [buffer.clone() for buffer in self.objective.buffers()]
        for name in self.batch_norms.keys() & statistics.keys():
            self.batch_norms[name].update(statistics.pop(name))
        for model, average in self.objective.ema_pairs():
            update_ema(model, average, applied * (1 - rates.ema_momentum))
        self.objective.after_step(statistics, clock)
        for buffer, unchanged in zip(self.objective.buffers(), before, strict=True):
            buffer.copy_(buffer.where(applied, unchanged))

    def _is_due(self, interval: int) -> bool:
        step = self.progress.step
        return step == self.settings.max_steps or (interval > 0 and step % interval == 0)

    def _wanted_length(self) -> int:
        """Only the main process reads the clock. The others give 0."""
        step, settings, deadline = self.progress.step, self.settings, self.deadline
        if deadline is None or step == settings.max_steps:
            return settings.max_steps
        return deadline.length(step, settings.max_steps, settings.eval_steps) if self.accelerator.is_main_process else 0

    def _should_save(self, store: CheckpointStore) -> bool:
        settings = self.settings
        if self._is_due(settings.milestone_steps) or store.has_failed():  # Saving raises the failure everywhere.
            return True
        overdue = 0 < 60 * settings.save_minutes < time.monotonic() - self.saved_at
        # Checkpoints of a diverging run would rotate the good ones away.
        return (overdue or self._is_due(settings.save_steps)) and not self.progress.skips_in_a_row

    def _save(self, store: CheckpointStore, reporter: Reporter) -> None:
        """Save a checkpoint. Training waits for the copy to the CPU, but not for the disk."""
        on_main_process(store.wait)
        keep, scaler = self.accelerator.is_main_process, self.accelerator.scaler
        checkpoint = Checkpoint(
            self.progress.step,
            tensors.copy_weights(self.objective, keep),
            tensors.copy_optimizer_state(self.optimizer, self.objective, keep),
            {
                "counters": self.progress.to_json(),
                "loss_scale": scaler and scaler.state_dict(),
                "bookmarks": gather_bookmarks(self.data),
            },
            reporter.history(),
            dict(self.data.unreadable.reasons),
        )
        if keep:
            store.save(checkpoint)
        self.saved_at = time.monotonic()

    def _log(self, reporter: Reporter) -> None:
        progress = self.progress
        taken = progress.score_names() - RESERVED_METRICS
        means = {
            ("train_" if name in taken else "") + name: float(mean) for name, mean in progress.unlogged.means().items()
        }
        progress.unlogged = Averages()
        line = {
            **({"epoch": progress.step * self.layout.global_batch / self.data.size} if self.data.size else {}),
            **means,
            **asdict(rates_at(progress.step, self.settings)),
            "skipped_steps": progress.skipped_steps,
            "unreadable_images": len(self.data.unreadable.reasons),
            "images_per_second": self.layout.global_batch / means["step_seconds"],
            "peak_memory_gb": peak_memory(self.accelerator.device) / 1e9,
        }
        reporter.log(progress.step, line)

    def _evaluate_if_due(self, reporter: Reporter) -> None:
        if self.evaluate is None or not self.progress.evaluation_due:
            return
        self.model.eval()
        step = self.progress.step
        with self.deadline.evaluating(step) if self.deadline else nullcontext():
            scores = self.progress.scores[step] = as_numbers(self.evaluate())
        reporter.log(step, scores)
        self.progress.evaluation_due = False
        self._enter_training_mode()
