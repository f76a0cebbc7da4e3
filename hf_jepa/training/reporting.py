"""Logging metrics to `metrics.jsonl`, the trackers and the progress bar."""

import importlib.util
import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..common.console import progress_bar
from ..common.errors import UsageError
from .settings import TrainingSettings

METRICS_FILE = "metrics.jsonl"
SENT_FILE = ".sent.jsonl"
TRACKER_PROJECT = "hf_jepa"
BAR_FORMAT = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"


def check_trackers(names: list[str]) -> None:
    """Refuse a tracker that is not installed, which Accelerate would silently skip."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"report_to: {name} is not installed. Run `pip install {name}`.")


class Reporter:
    """Logs metrics, on the main process only. `history` is the log up to `step`, from a checkpoint."""

    def __init__(
        self, accelerator: Accelerator, settings: TrainingSettings, run_id: str, step: int, history: bytes
    ) -> None:
        self.accelerator = accelerator
        self.path = Path(settings.output_dir, METRICS_FILE)
        self.already_sent: set[tuple[Any, ...]] = set()
        if accelerator.is_main_process:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # A killed run logged past its checkpoint. Those steps come again, but a remote tracker cannot forget.
            if history and settings.report_to:
                self.already_sent = _remember_sent(self.path, history)
            self.path.write_bytes(history)
            self._start_trackers(settings, run_id, history)
        self.bar = progress_bar(
            initial=step, total=settings.max_steps, bar_format=BAR_FORMAT, smoothing=0.05, disable=settings.disable_tqdm
        )

    def _start_trackers(self, settings: TrainingSettings, run_id: str, history: bytes) -> None:
        if "tensorboard" in settings.report_to:
            # Written anew from the history, which also fills in what a killed run had not flushed.
            for events in self.path.parent.glob(f"{TRACKER_PROJECT}/events.out.tfevents.*"):
                events.unlink()
        name = settings.run_name or self.path.parent.resolve().name
        options = {
            "wandb": {"name": name, "id": run_id, "resume": "allow", "dir": settings.output_dir},
            "trackio": {"name": f"{name}-{run_id[:6]}", "resume": "allow"},  # It knows a run by its name alone.
        }
        self.accelerator.init_trackers(TRACKER_PROJECT, init_kwargs=options)
        for tracker in self.accelerator.trackers:
            if tracker.name == "tensorboard":
                for line in _lines(history):
                    step = line.pop("step")
                    tracker.log({key: value for key, value in line.items() if value is not None}, step=step)
            else:
                tracker.store_init_configuration(settings.model_dump(mode="json"))

    def advance(self) -> None:
        self.bar.update()

    def log(self, step: int, values: dict[str, float]) -> None:
        if not self.accelerator.is_main_process:
            return
        # JSON has no NaN.
        line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
        for tracker in self.accelerator.trackers:
            if tracker.name == "tensorboard" or _identity(line) not in self.already_sent:
                tracker.log(values, step=step)
        if "images_per_second" in values:
            loss, speed = values.get("loss", math.nan), values["images_per_second"]
            self.bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.{0 if speed >= 10 else 2}f} samples/s", refresh=False)

    def history(self) -> bytes:
        return self.path.read_bytes() if self.accelerator.is_main_process else b""

    def close(self) -> None:
        self.bar.close()
        for tracker in self.accelerator.trackers:
            tracker.finish()


def _remember_sent(log: Path, history: bytes) -> set[tuple[Any, ...]]:
    """Identify the lines logged past `history`, which trackers already have. A file keeps them across restarts."""
    sent = log.with_name(SENT_FILE)
    with sent.open("ab") as file:
        file.write((log.read_bytes()[len(history) :] if log.is_file() else b"") + b"\n")
    return {_identity(line) for line in _lines(sent.read_bytes())}


def _lines(log: bytes) -> list[dict[str, Any]]:
    lines = []
    for text in log.splitlines():
        with suppress(ValueError):  # a line cut short when the run was killed
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def _identity(line: dict[str, Any]) -> tuple[Any, ...]:
    return (line["step"], *line)
