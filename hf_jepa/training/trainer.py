"""`Trainer`: the training loop alone, for a data set and an objective with its own networks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..common.errors import UsageError
from ..common.processes import on_main_process
from ..common.settings import AUTO, Settings
from ..data.formats import UnreadableFiles
from ..data.loading import TrainingData
from ..data.opening import open_data
from ..data.reading import ImageReader
from ..data.settings import DataSettings
from .checkpoints import files
from .checkpoints.search import newest_intact
from .checkpoints.store import CheckpointStore, RunInfo
from .devices import join_processes
from .loop import TrainingLoop
from .objective import Objective
from .progress import Scores
from .reporting import METRICS_FILE
from .settings import FREE_ON_RESUME, TrainingSettings


class Trainer(TrainingLoop):
    """Trains any `Objective` on `data`, which is a data set of 8-bit images as `train` takes them.

    `evaluate` is called on every process at step 0, every `eval_steps` and at the end.
    """

    def __init__(
        self,
        objective: Objective,
        data: Any,
        settings: TrainingSettings,
        evaluate: Callable[[], Scores] | None = None,
    ) -> None:
        processes, reading = join_processes().num_processes, DataSettings()
        opened, reader = open_data(reading, data), ImageReader(reading)
        fixed = {key: getattr(settings, key) for key in TrainingSettings.model_fields if key not in FREE_ON_RESUME}
        fixed["the global batch"] = (
            processes * settings.per_device_train_batch_size * settings.gradient_accumulation_steps
        )
        fixed["the number of images"] = opened.size
        record = {"trainer": fixed, "contents": opened.contents}
        checkpoint = _checkpoint_to_resume(settings, record)
        if checkpoint and (
            change := opened.replaced(checkpoint.run.get("contents", {}), reader, checkpoint.unreadable)
        ):
            raise UsageError(
                f"Cannot resume: {change}. Restore the data, or load the checkpoint's {files.WEIGHTS_FILE} into your "
                "objective and train in another folder."
            )
        batches = TrainingData(opened.sampler, opened.size, reader, UnreadableFiles(reading.max_unreadable))
        store = CheckpointStore(settings, lambda: RunInfo(record))
        super().__init__(objective, batches, settings, store, checkpoint, evaluate)


def _checkpoint_to_resume(settings: TrainingSettings, record: dict[str, Any]) -> files.Checkpoint | None:
    """Find the checkpoint to resume from. Refuse keys that only `train` acts on, and overwriting another run."""
    resumes = getattr(settings, "resume_from_checkpoint", None) == AUTO
    own = TrainingSettings.model_fields.keys() - {"base_learning_rate"}
    if resumes:
        own.add("resume_from_checkpoint")
    others = (key for key, value in settings if key not in own and not isinstance(value, Settings))
    if ignored := settings.changed(others):
        raise UsageError(f"A Trainer would ignore this {ignored[0]}. Leave it out, or use `train`.")
    folder = Path(settings.output_dir)

    def find() -> Path | None:
        if not resumes and (files.steps_in(folder) or (folder / METRICS_FILE).exists()):
            raise UsageError(f'{folder} already holds a run. Choose another, or set resume_from_checkpoint="auto".')
        return newest_intact(folder)

    if (found := on_main_process(find)) is None:
        return None
    checkpoint = files.read(found)
    if "trainer" not in checkpoint.run:
        raise UsageError(f"`train` wrote {found}. Resume it with that.")
    for key, before in checkpoint.run["trainer"].items():
        if (now := record["trainer"][key]) != before:
            raise UsageError(f"Cannot resume with other settings: {key} was {before}, and is now {now}.")
    if settings.max_steps < checkpoint.step:
        raise UsageError(f"Cannot resume with max_steps {settings.max_steps}: the run is at step {checkpoint.step}.")
    return checkpoint
