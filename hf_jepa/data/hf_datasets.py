"""Images in a `datasets` data set, on the Hub or on disk."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError, did_you_mean, first_line
from .image_set import UNLABELLED, ImageSet, Labels, Source
from .settings import DataSettings


class DatasetImages(ImageSet):
    def __init__(self, dataset: Any, settings: DataSettings) -> None:
        import datasets

        self.column = _find_column(dataset.features, datasets.Image, settings.image_column, "image")
        if self.column is None:
            raise UsageError(
                f"No column holds images. Name one of {', '.join(dataset.features)} with --data.image_column."
            )
        label_column = _find_column(dataset.features, datasets.ClassLabel, settings.label_column, "label")
        if label_column is not None:
            values = dataset.with_format("arrow")[label_column].to_pylist()
            if names := getattr(dataset.features[label_column], "names", None):
                self.labels = Labels(np.array([UNLABELLED if value is None else value for value in values]), names)
            else:
                self.labels = Labels.from_values(values)
        self.rows = dataset.select_columns(self.column).cast_column(self.column, datasets.Image(decode=False))

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, index: int) -> bytes | str:
        stored = self.rows[index][self.column]
        return stored["bytes"] or stored["path"]


def _find_column(features: dict[str, Any], kind: type, named: str | None, role: str) -> str | None:
    if named is not None:
        if named not in features:
            raise UsageError(f"data.{role}_column: there is no column {named!r}.{did_you_mean(named, features)}")
        return named
    found = [name for name, feature in features.items() if isinstance(feature, kind)]
    if len(found) > 1:
        raise UsageError(f"Several columns hold {role}s: {', '.join(found)}. Choose one with --data.{role}_column.")
    return found[0] if found else None


def open_dataset(location: str, settings: DataSettings) -> Source:
    # Otherwise `datasets` reports every load, of local files too, to a download counter.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    path = Path(location)
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            loaded = datasets.load_from_disk(location)
        elif path.is_file():
            loaded = datasets.load_dataset("parquet", data_files=location)
        else:
            loaded = datasets.load_dataset(location)
    except Exception as error:
        raise UsageError(f"Cannot open {location} as a folder or a data set: {first_line(error)}") from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    hub_id = None if path.exists() else location
    return Source(
        {str(name): DatasetImages(split, settings) for name, split in splits.items()},
        hub_id or "a local data set",
        hub_id,
    )
