"""Finding a table's columns by name."""

import re
from collections.abc import Collection

from ...common.errors import UsageError, did_you_mean
from ..settings import DataSettings

IMAGE_NAMES = ("image", "img", "path", "filepath", "imagepath", "file", "filename", "imagefile", "url", "imageurl")
VIDEO_NAMES = ("video", "videopath", "videofile", "videourl", "clip", "mp4", "frames", "framedir")
LABEL_NAMES = ("label", "class", "cls", "classname", "labelname", "category", "target")


def media_names(settings: DataSettings) -> tuple[str, ...]:
    return (*VIDEO_NAMES, *IMAGE_NAMES, "videoid") if settings.is_video else IMAGE_NAMES


def names_only_videos(columns: Collection[str]) -> bool:
    plain = set(map(plain_name, columns))
    return not plain.isdisjoint((*VIDEO_NAMES, "videoid")) and plain.isdisjoint(IMAGE_NAMES)


def plain_name(name: str) -> str:
    """Normalise a column name, so that `File Name`, `file_name` and `filename` match."""
    return re.sub(r"[\W_]", "", name.lower())


def find_column(columns: Collection[str], named: str | None, usual: Collection[str], setting: str) -> str | None:
    """The column that the user `named`, which must exist, or else the first with one of the `usual` names."""
    if named in columns:
        return named
    by_plain_name = {plain_name(column): column for column in reversed(list(columns))}
    if named is None:
        return next((by_plain_name[name] for name in usual if name in by_plain_name), None)
    if plain_name(named) not in by_plain_name:
        hint = did_you_mean(named, columns) or f" The columns are {', '.join(columns)}."
        raise UsageError(f"data.{setting}: there is no column {named!r}.{hint}")
    return by_plain_name[plain_name(named)]
