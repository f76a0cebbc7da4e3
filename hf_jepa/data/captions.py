"""Checks for missing captions, and reading files of sentences."""

from pathlib import Path

import numpy as np

from ..common.errors import HoldsVideos, UsageError
from ..common.text_files import read_text
from .image_set import Description, ImageSet
from .settings import DataSettings
from .sources.annotations import CAPTION_NAMES, Annotations, captions_in
from .sources.columns import plain_name
from .sources.source import Source
from .sources.splits import VIDEOS
from .sources.tables import read_table

NO_CAPTION = "its caption is empty"
ROWS_LOOKED_AT = 64


def has_captions(images: ImageSet) -> bool:
    rows = np.linspace(0, len(images) - 1, min(len(images), ROWS_LOOKED_AT)).astype(int).tolist()
    return any(images.item(row).captions for row in (rows if images.is_costly_to_describe else range(len(images))))


def check_captioned(images: ImageSet, source: Source) -> None:
    if has_captions(images):
        return
    if source.skipped[VIDEOS]:
        raise HoldsVideos(f"{source.location} has no images with captions. For its videos, pass --data.media video.")
    raise UsageError(
        f"{source.location} has no captions. Give a table with a `text` column, name another with "
        "--data.caption_column, or put a .txt file beside each sample."
    )


def without_captions(images: ImageSet) -> dict[str, str]:
    """Map the name of each sample with no caption to the reason for skipping it.

    The result is empty where captions are costly to read. Training then finds such samples as it goes.
    """
    items = () if images.is_costly_to_describe else images.items()
    return {item.name: NO_CAPTION for item in items if not item.captions}


def read_sentences(path: Path, settings: DataSettings) -> list[Description]:
    """Read one `Description` for each line of a `.txt` file, or for each caption in a table."""
    if path.suffix.lower() == ".txt":
        rows = [Description(captions_in([line])) for line in read_text(path).split("\n")]
    else:
        headings = {*CAPTION_NAMES, plain_name(settings.caption_column or "text")}
        table = read_table(path, lambda cell: plain_name(cell) in headings, lambda _: False, lambda _: False)
        annotations = Annotations.find(table, settings)
        if not annotations.captions:
            raise UsageError(f"{path} has no `text` column. Name one with --data.caption_column, or give a .txt file.")
        records = (dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True))
        rows = [description for record in records if (description := annotations.description(record))]
    if not (sentences := [row._replace(captions=(caption,)) for row in rows for caption in row.captions]):
        raise UsageError(f"{path} holds no sentences.")
    return sentences
