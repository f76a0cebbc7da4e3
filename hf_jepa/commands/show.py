"""`hf-jepa show`: what an encoder makes of each patch of a few images."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from ..data.formats import UnreadableImage
from ..data.image_set import Item
from ..data.settings import DataSettings
from ..errors import UsageError
from ..evaluation.encoders import Encoder
from ..evaluation.pictures import pca_maps, similarity_map, to_picture
from .shared import Place, start, writable

TILE, GAP, HEADING = 224, 6, 22
MOST_FILES = 64
COLUMNS = ("image", "PCA of patch features", "similarity to the marked patch")


def show(
    model: Place, files: Sequence[Place], out: Place, patch: Sequence[int] | None = None, image_size: int | None = None
) -> None:
    """One row for each file. `patch` is a row and a column, by default the middle."""
    path = writable(out, (".png", ".jpg", ".jpeg", ".webp"))
    if len(files) > MOST_FILES:
        raise UsageError(f"show takes at most {MOST_FILES} files, not {len(files):,}.")
    if any(Path(file).resolve() == path.resolve() for file in files):
        raise UsageError(f"{path} is one of the inputs. Choose another --out.")
    encoder = Encoder.load(os.fspath(model), DataSettings(), image_size, start(1, 0)[0])
    views, grids = [], []
    for file in files:
        try:
            image = encoder.prepare.reader.read(Item(os.fspath(file), None, partial(Path, file)))
        except UnreadableImage as error:
            raise UsageError(f"Cannot read {file}: {error}") from error
        views.append(to_picture(encoder.prepare.view(image)))
        grids.append(encoder(encoder.prepare(image)[None], "dense")[0])

    rows, columns = grids[0].shape[:2]
    row, column = patch or (rows // 2, columns // 2)
    if not (0 <= row < rows and 0 <= column < columns):
        raise UsageError(
            f"patch {row} {column} is outside the grid of {rows} rows and {columns} columns, counted from 0."
        )
    mark = [TILE * column / columns, TILE * row / rows, TILE * (column + 1) / columns - 1, TILE * (row + 1) / rows - 1]

    sheet = Image.new("RGB", (GAP + len(COLUMNS) * (TILE + GAP), HEADING + len(files) * (TILE + GAP)), "white")
    for across, heading in enumerate(COLUMNS):
        ImageDraw.Draw(sheet).text((GAP + across * (TILE + GAP), 3), heading, "black", font_size=14)
    for down, (view, components, grid) in enumerate(zip(views, pca_maps(torch.stack(grids)), grids, strict=True)):
        for across, picture in enumerate((view, components, similarity_map(grid, row, column))):
            tile = picture.resize((TILE, TILE), Image.Resampling.NEAREST)
            if across != 1:
                ImageDraw.Draw(tile).rectangle(mark, outline="#00d0ff", width=2)
            sheet.paste(tile, (GAP + across * (TILE + GAP), HEADING + down * (TILE + GAP)))
    sheet.save(path)
