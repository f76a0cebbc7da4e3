"""Looking for the files of a list that are not where it says."""

import os
from collections import Counter
from collections.abc import Sequence

from ...common.errors import UsageError
from ..formats import has_media_suffix
from ..settings import DataSettings
from .files import FileImages, is_url
from .folders import list_files
from .masks import find_masks
from .matching import FileIndex, as_on_disk

ROWS_LOOKED_AT = 1000


def locate(images: FileImages, splits: Sequence[str | None], name: str, settings: DataSettings) -> list[str]:
    """Point `images`, from the list `name`, at its files if it spells them otherwise. Return a note if it does.

    Other folders are searched only if no file is in place. Otherwise a missing file might be taken for a namesake.
    """
    local = [row for row, file in enumerate(images.files) if file and not is_url(file)]
    looked_at = local[:: 1 + len(local) // ROWS_LOOKED_AT]
    if all(_exists(images, row) for row in looked_at):
        return []
    images.paths = as_on_disk(images.root, images.files)
    if any(_exists(images, row) for row in looked_at):
        return []

    files = [file for file in list_files(images.root, Counter()) if has_media_suffix(file, settings.is_video)]
    masks = find_masks(files, images.root.joinpath)
    index = FileIndex([file for file in files if file not in masks])
    matches = index.match([images.files[row] for row in local], [(images.label(row), splits[row]) for row in local])
    for row, found in zip(local, matches, strict=True):
        if len(found) > 1:
            raise UsageError(
                f"{name}: {images.files[row]} could be {index.names[found[0]]} or {index.names[found[1]]}. "
                "Give the folder that its paths start from as --data.root."
            )
        if found:
            images.paths[row] = index.names[found[0]]
    if (row := next((row for row in looked_at if _exists(images, row)), -1)) < 0:
        return []
    return [f"The files of {name} are found by their names, such as {images.paths[row]} for {images.files[row]}."]


def _exists(images: FileImages, row: int) -> bool:
    try:
        return os.path.lexists(images.fetch(row))
    except OSError:  # a cell that is too long for a name
        return False
