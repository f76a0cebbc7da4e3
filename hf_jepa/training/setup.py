"""The data, checkpoint store and checkpoint of a `Trainer`, and how one that is used alone builds them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.errors import UsageError
from ..common.settings import AUTO, Settings
from ..data.loading import BatchLayout, TrainingData
from ..data.opening import open_data
from ..data.reading import ImageReader
from ..data.settings import DataSettings
from ..data.unreadable import UnreadableFiles
from .checkpoints import files
from .checkpoints.search import newest_intact
from .checkpoints.store import CheckpointStore, RunInfo
from .processes import on_main_process
from .reporting import METRICS_FILE
from .settings import FREE_ON_RESUME, TrainingSettings


@dataclass(frozen=True)
class Setup:
    data: TrainingData
    store: CheckpointStore
    checkpoint: files.Checkpoint | None  # to resume from

    @classmethod
    def of(cls, dataset: Any, settings: TrainingSettings, layout: BatchLayout) -> "Setup":
        data = training_data_of(dataset)
        record = _record_of(settings, layout, data)
        return cls(data, CheckpointStore(settings, lambda: RunInfo(record)), _checkpoint_to_resume(settings, record))


def training_data_of(dataset: Any) -> TrainingData:
    settings = DataSettings()
    data = open_data(settings, dataset)
    return TrainingData(data.sampler, data.size, ImageReader(settings), UnreadableFiles(settings.max_unreadable))


def _record_of(settings: TrainingSettings, layout: BatchLayout, data: TrainingData) -> dict[str, Any]:
    """The settings and sizes that must not change when a run is resumed."""
    fixed = {key: getattr(settings, key) for key in TrainingSettings.model_fields if key not in FREE_ON_RESUME}
    return {"trainer": fixed | {"the global batch": layout.global_batch, "the number of images": data.size}}


def _checkpoint_to_resume(settings: TrainingSettings, record: dict[str, Any]) -> files.Checkpoint | None:
    """Find the checkpoint to resume from. Refuse keys that only `train` acts on, and overwriting another run."""
    resumes = getattr(settings, "resume_from_checkpoint", None) == AUTO
    own = (TrainingSettings.model_fields.keys() - {"base_learning_rate"}) | {"resume_from_checkpoint" * resumes}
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
