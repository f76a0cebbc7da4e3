"""From what the user typed to the images to train on and to score on."""

import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import UsageError
from .folders import open_folder
from .hf_datasets import open_dataset
from .image_set import ImageSet, Source
from .sample import open_sample
from .settings import SAMPLE, DataSettings


@dataclass(frozen=True)
class RunData:
    train: ImageSet
    eval: ImageSet | None
    source: Source


def open_data(settings: DataSettings) -> RunData:
    source = open_source(settings.train, settings)
    train = _first_split(source, "train")
    if train is None or len(train) == 0:
        raise UsageError(f"{settings.train} has no images in a train split. It has: {', '.join(source.splits)}.")
    if settings.eval is None:
        return RunData(train, _first_split(source, "validation", "test"), source)
    return RunData(train, _first_split(open_source(settings.eval, settings), "validation", "test", "train"), source)


def open_source(location: str, settings: DataSettings) -> Source:
    if location == SAMPLE:
        return open_sample()
    path = Path(location).expanduser()
    if not path.exists():
        if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location) and not path.parent.exists():
            return open_dataset(location, settings)
        raise UsageError(f"{location} does not exist. Give an image folder, or a Hub data set as org/name.")
    if path.is_dir():
        if source := open_folder(path):
            return source
        if not any(file.suffix in (".parquet", ".arrow") for file in path.rglob("*")):
            raise UsageError(f"{location} holds no images.")
    return open_dataset(str(path), settings)


def _first_split(source: Source, *names: str) -> ImageSet | None:
    return next((source.splits[name] for name in names if name in source.splits), None)
