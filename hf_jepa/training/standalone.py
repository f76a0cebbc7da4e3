"""What a `Trainer` does for itself when no run has prepared its data and its folder."""

from pathlib import Path
from typing import Any

from ..data.loading import TrainingData
from ..data.opening import open_data
from ..data.reading import ImageReader
from ..data.settings import DataSettings
from ..data.unreadable import UnreadableFiles
from ..errors import UsageError
from ..settings import AUTO, Settings
from .checkpoints import files
from .checkpoints.search import newest_intact
from .processes import on_main_process
from .reporting import METRICS_FILE
from .settings import TrainingSettings


def training_data_of(dataset: Any) -> TrainingData:
    settings = DataSettings()
    data = open_data(settings, dataset)
    return TrainingData(data.feed, data.size, ImageReader(settings), UnreadableFiles(settings.max_unreadable))


def checkpoint_to_resume(settings: TrainingSettings) -> files.Checkpoint | None:
    """Also refuses the keys of a recipe that only `train` acts on, and a folder whose run would be overwritten."""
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

    return files.read(found) if (found := on_main_process(find)) else None
