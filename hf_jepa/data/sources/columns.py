"""Finding a table's columns by name."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ...common.errors import UsageError, did_you_mean
from ..image_set import label_name
from ..settings import NO_LABELS, DataSettings
from .splits import HELD_OUT, split_in_cell

IMAGE_NAMES = ("image", "img", "path", "filepath", "imagepath", "file", "filename", "imagefile", "url", "imageurl")
ID_NAMES = ("imageid", "imagename", "imgid", "fileid", "id")  # which may hold the names of files, without suffixes
VIDEO_NAMES = ("video", "videopath", "videofile", "videourl", "clip", "mp4", "frames", "framedir")
LABEL_NAMES = ("label", "class", "cls", "classname", "labelname", "category", "target")
MASK_NAMES = ("mask", "maskpath", "maskfile", "segmentation", "segmentationmask", "annotation")
OTHER_SPLIT_NAMES = (
    "set",
    "subset",
    "partition",
    "phase",
    "stage",
    "usage",
    "dataset",
    "datasplit",
    "splitname",
    "fold",
)
NAMED_COLUMNS = 8
FLAGS = {**dict.fromkeys(("1", "true", "yes", "y", "x"), True), **dict.fromkeys(("0", "false", "no", "n", ""), False)}


class MissingColumn(UsageError):
    """The column that the key `data.{setting}` names is not in a source."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


class NoColumns(MissingColumn):
    """A column is named for a source that has none at all, such as a plain folder."""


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
    if (setting, named) == ("label_column", NO_LABELS):
        return None
    if named in columns:
        return named
    by_plain_name = {plain_name(column): column for column in reversed(list(columns))}
    if named is None:
        return next((by_plain_name[name] for name in usual if name in by_plain_name), None)
    if plain_name(named) not in by_plain_name:
        hint = did_you_mean(named, columns) or f" The columns are {', '.join(columns)}."
        raise MissingColumn(f"data.{setting}: there is no column {named!r}.{hint}", setting)
    return by_plain_name[plain_name(named)]


def flag_columns(columns: Collection[str], settings: DataSettings) -> list[str]:
    """The columns, one for each tag, if `data.label_column` joins several names by commas."""
    named = settings.named_label_column or ""
    if "," not in named or plain_name(named) in map(plain_name, columns):
        return []
    return [str(find_column(columns, name.strip(), (), "label_column")) for name in named.split(",") if name.strip()]


def tags_in(row: Mapping[str, Any]) -> str | None:
    """The label of a row of `flag_columns`, as a JSON list. A row with every cell empty has none."""
    cells = {column: re.sub(r"[.,]0+$", "", (label_name(cell) or "").lower()) for column, cell in row.items()}
    if odd := [column for column, cell in cells.items() if cell not in FLAGS]:
        raise UsageError(f"The column {odd[0]} holds {cells[odd[0]][:30]!r}. Joined columns must hold 0 or 1.")
    return json.dumps([column for column, cell in cells.items() if FLAGS[cell]]) if any(cells.values()) else None


def find_split_column(columns: Collection[str], cells_of: Callable[[str], Iterable[Any]]) -> str | None:
    """The column named `split`, or one with a name like `subset` whose cells name a held-out split."""
    others = (
        column
        for column in columns
        if plain_name(column) in OTHER_SPLIT_NAMES
        and any(split_in_cell(cell) in HELD_OUT for cell in set(map(str, cells_of(column))))
    )
    return find_column(columns, None, ("split",), "split") or next(others, None)


def unused_columns(
    place: str, columns: Iterable[str], used: Collection[str | None], settings: DataSettings
) -> list[str]:
    """A note on the columns that could hold the labels of `place`, for when none of them is known to."""
    others = [column for column in columns if column not in used]
    if not others or settings.ignores_labels or settings.reads_captions:
        return []
    choice = others[0] if len(others) == 1 else f"and one of {', '.join(others[:NAMED_COLUMNS])}"
    flags = " Join columns of 0 and 1 by commas." * (len(others) > 1)
    return [f"No column of {place} is known to hold labels. If one does, pass --data.label_column {choice}.{flags}"]
