"""A file of features as a source of samples, so that a command can take it in place of their pictures."""

import math
from dataclasses import dataclass

import numpy as np

from ...data.settings import DataSettings
from ...data.sources.source import Source, Split
from ...data.table import TRAIN, Item, SampleTable
from .gallery import FeatureFile, Row


@dataclass(frozen=True, eq=False)
class StoredVector:
    """An `Item.fetch` for a sample of which only the features are left. They come as an image of one row."""

    features: FeatureFile
    row: int

    def __call__(self) -> np.ndarray:
        return self.features.vectors[self.row][None]


def source_of_features(file: FeatureFile, settings: DataSettings) -> Source:
    def item(number: int, row: Row) -> Item:
        span = (float(row["start"]), float(row["end"])) if "start" in row else None
        label = None if settings.ignores_labels else row.get("label")
        fetch = StoredVector(file, number)
        return Item(row["id"], label, fetch, None if span == (0, math.inf) else span, split=row.get("split") or TRAIN)

    source = Source(str(file.path), settings, {})
    source.splits = source.divide([SampleTable.of(item(*each) for each in file.rows(range(file.count)).items())])
    if len(source.splits) == 1:
        [source.default_split] = source.splits
    if settings.named_label_column:
        source.notes.append(f"{file.path} has the labels that `embed` read, whatever data.label_column says.")
    return source


def are_stored(split: Split) -> bool:
    """Whether the samples are features. A table of labels may also name some that their file lacks."""
    return isinstance(split, SampleTable) and any(isinstance(fetch, StoredVector) for fetch in split.columns["fetch"])
