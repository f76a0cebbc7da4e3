"""Where a run's numbers go: `metrics.jsonl`, the trackers and the progress bar."""

import importlib.util
import json
import math
import sys
from pathlib import Path

from accelerate import Accelerator
from tqdm.auto import tqdm

from ..errors import UsageError
from .settings import TrainingSettings

METRICS_FILE = "metrics.jsonl"
TRACKER_PROJECT = "hf_jepa"
BAR_FORMAT = "{percentage:3.0f}%|{bar}| step {n}/{total}, {remaining} left{postfix}"
SECONDS_BETWEEN_BARS_IN_A_FILE = 15


def check_trackers(names: list[str]) -> None:
    """Accelerate would skip a missing tracker without a word."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"report_to: {name} is not installed. Run `pip install {name}`.")


class Reporter:
    """Does nothing except on the main process."""

    def __init__(self, accelerator: Accelerator, settings: TrainingSettings) -> None:
        self.accelerator = accelerator
        self.path = Path(settings.output_dir, METRICS_FILE)
        if accelerator.is_main_process:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
            self._start_trackers(settings)
        # On standard output, because `accelerate launch` pipes standard error and so hides the terminal.
        self.bar = tqdm(
            total=settings.max_steps,
            file=sys.stdout,
            bar_format=BAR_FORMAT,
            dynamic_ncols=True,
            smoothing=0.05,
            mininterval=0.2 if sys.stdout.isatty() else SECONDS_BETWEEN_BARS_IN_A_FILE,
            maxinterval=math.inf,
            disable=settings.disable_tqdm or not accelerator.is_main_process,
        )

    def _start_trackers(self, settings: TrainingSettings) -> None:
        named = {"name": settings.run_name or self.path.parent.resolve().name}
        self.accelerator.init_trackers(
            TRACKER_PROJECT, init_kwargs={"wandb": {**named, "dir": settings.output_dir}, "trackio": named}
        )
        for tracker in self.accelerator.trackers:
            # TensorBoard takes only flat values, and would file them as a run of their own.
            if tracker.name != "tensorboard":
                tracker.store_init_configuration(settings.model_dump(mode="json"))

    def advance(self) -> None:
        self.bar.update()

    def log(self, step: int, values: dict[str, float]) -> None:
        if not self.accelerator.is_main_process:
            return
        # JSON has no NaN.
        line = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step, **line}) + "\n")
        self.accelerator.log(values, step=step)
        if "images_per_second" in values:
            loss, speed = values.get("loss", math.nan), values["images_per_second"]
            self.bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} images/s", refresh=False)

    def say(self, text: str) -> None:
        if self.accelerator.is_main_process:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()

    def close(self) -> None:
        self.bar.close()
        for tracker in self.accelerator.trackers:
            tracker.finish()
