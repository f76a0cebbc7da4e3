"""`hf-jepa show`: visualises an encoder's patch features for a few images or videos, or a decoder's output."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..data.formats import UnreadableImage, has_video_suffix
from ..data.settings import VIDEO_KEYS
from ..data.table import Item
from ..data.transforms import Normalize
from ..evaluation.generation.sampling import as_bytes, powers_of_two, seeded_generator, shrunk
from ..evaluation.report.pictures import masked_picture, pca_maps, similarity_map, to_picture
from ..pretrained.encoder import Encoder
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .options import SHOW_FLAGS
from .shared import data_settings, start

TILE, GAP, HEADING = 224, 6, 22
MAX_FILES = 64
FRAMES_SHOWN = 4  # frames shown for each clip
COLUMNS = ("image", "PCA of patch features", "similarity to the marked patch")

Columns = list[tuple[str, list[Image.Image]]]  # each with its heading
DECODINGS_OF_A_BLOCK = (
    2  # Decodings of the masked block. What they have in common comes from the prediction, not from the noise.
)


def show(
    model: Place,
    files: Sequence[Place],
    out: Place,
    patch: Sequence[int] | None = None,
    image_size: int | None = None,
    num_frames: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> None:
    """Write a picture with a row for each image and a few for each video. `patch` is the query's (row, column)."""
    outputs = Outputs()
    path = outputs.add_file(out, "--out", (".png", ".jpg", ".jpeg", ".webp"))
    if len(files) > MAX_FILES:
        raise UsageError(f"show takes at most {MAX_FILES} files, not {len(files):,}.")
    outputs.check_inputs(files)
    outputs.check_files(frame for file in files for frame in Path(file).glob("*"))  # A folder of frames is a video.
    settings = data_settings(data_options, SHOW_FLAGS)
    video_views, device = VideoViews(num_frames=num_frames), start(1, 0)[0]
    saved = SavedModel.find(model)
    saved.expect_its_data(settings)
    if settings.changed(VIDEO_KEYS) or any(has_video_suffix(os.fspath(file)) or Path(file).is_dir() for file in files):
        settings.expect("video", saved.name)
    if not saved.kind.decodes:
        encoder = saved.load_encoder(settings, device, image_size, video_views, bf16)
        columns = _feature_maps(encoder, (_read(encoder, file) for file in files), patch)
    elif image_size is not None:
        raise UsageError("A decoder draws only at its own size. Leave --image_size out.")
    else:
        whole = saved.load(device)
        encoder = saved.encoder_in(whole, settings)
        views = torch.stack([encoder.prepare.view(_read(encoder, file)) for file in files])
        centre = _chosen(patch, *[encoder.backbone.model.config.grid_size] * 2)
        columns = decodings(getattr(whole, "tokenizer", whole), views, centre)
    outputs.write_file(path, _sheet(columns).save)
    say(f"Wrote {path}")


def _read(encoder: Encoder, file: Place) -> Tensor:
    try:
        return encoder.prepare.reader.read(Item(os.fspath(file), None, partial(Path, file)))
    except UnreadableImage as error:
        raise UsageError(f"Cannot read {file}: {error}") from error


def _feature_maps(encoder: Encoder, images: Iterable[Tensor], patch: Sequence[int] | None) -> Columns:
    views: list[Image.Image] = []
    grids: list[Tensor] = []
    firsts: list[int] = []  # for each row, the first row of the same file, which holds the marked patch
    for image in images:
        moments = _moments(encoder, image)
        firsts += [len(grids)] * len(moments)
        views += [_tile(to_picture(view)) for view, _ in moments]
        grids += [grid for _, grid in moments]

    rows, columns = grids[0].shape[:2]
    row, column = _chosen(patch, rows, columns)
    similar = [
        _tile(similarity_map(grid, grids[first][row, column])) for grid, first in zip(grids, firsts, strict=True)
    ]
    mark = [TILE * column / columns, TILE * row / rows, TILE * (column + 1) / columns - 1, TILE * (row + 1) / rows - 1]
    for first in set(firsts):
        for tile in (views[first], similar[first]):
            ImageDraw.Draw(tile).rectangle(mark, outline="#00d0ff", width=2)
    return list(zip(COLUMNS, (views, pca_maps(torch.stack(grids)), similar), strict=True))


def _chosen(patch: Sequence[int] | None, rows: int, columns: int) -> tuple[int, int]:
    row, column = patch or (rows // 2, columns // 2)
    if not (0 <= row < rows and 0 <= column < columns):
        raise UsageError(
            f"patch {row} {column} is outside the grid of {rows} rows and {columns} columns, counted from 0."
        )
    return row, column


def _tile(picture: Image.Image) -> Image.Image:
    return picture.resize((TILE, TILE), Image.Resampling.NEAREST)


def _sheet(columns: Columns) -> Image.Image:
    sheet = Image.new("RGB", (GAP + len(columns) * (TILE + GAP), HEADING + len(columns[0][1]) * (TILE + GAP)), "white")
    for across, (heading, pictures) in enumerate(columns):
        ImageDraw.Draw(sheet).text((GAP + across * (TILE + GAP), 3), heading, "black", font_size=14)
        for down, picture in enumerate(pictures):
            sheet.paste(_tile(picture), (GAP + across * (TILE + GAP), HEADING + down * (TILE + GAP)))
    return sheet


def _moments(encoder: Encoder, image: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the frames to show, each with its features (rows, columns, width). A still image gives one."""
    view, features = encoder.prepare.view(image), encoder(encoder.prepare(image)[None], "dense")[0]
    if not isinstance(encoder, VideoEncoder):
        return [(view, features)]
    frames = view[0, view.shape[1] // 2, :: view.shape[2] // len(features)]
    count = 1 if (frames == frames[0]).all() else min(FRAMES_SHOWN, len(frames))
    return [(frames[step], features[step]) for step in torch.linspace(0, len(frames) - 1, count).round().long()]


@torch.no_grad()
def decodings(tokenizer: Any, views: Tensor, centre: Sequence[int]) -> list[tuple[str, list[Image.Image]]]:
    """Return titled columns of pictures for uint8 `views`. The masked block is half their width, around `centre`."""
    config, rows = tokenizer.config, range(len(views))
    pixel_values = Normalize(config.image_mean, config.image_std)(views).to(tokenizer.device)
    slots = tokenizer.encode(pixel_values)
    columns = [("image", [to_picture(view) for view in views])]
    for count in powers_of_two(config.num_slots):
        drawn = as_bytes(tokenizer.decode(slots[:, :count], generator=seeded_generator(0, rows)))
        columns.append((f"{count} slots" if count > 1 else "1 slot", [to_picture(image) for image in drawn]))
    if tokenizer.predictor is None:
        return columns

    grid = config.encoder_config.grid_size
    top, left = (min(max(place - grid // 4 - (grid == 2), 0), grid - grid // 2) for place in centre)
    is_hidden = torch.zeros(grid, grid, dtype=torch.bool)
    is_hidden[top : top + grid // 2, left : left + grid // 2] = True
    columns.append(("hidden block", [masked_picture(view, ~is_hidden, is_hidden) for view in views]))
    slots = tokenizer.encode_predicted(pixel_values, is_hidden.flatten().to(tokenizer.device))
    in_block = F.interpolate(is_hidden[None, None].float(), config.decoded_size).bool()
    for seed in range(DECODINGS_OF_A_BLOCK):
        drawn = as_bytes(tokenizer.decode(slots, generator=seeded_generator(seed, rows)))
        filled = drawn.where(in_block, shrunk(views, config.decoded_size))
        columns.append((f"predicted, draw {seed + 1}", [to_picture(image) for image in filled]))
    return columns
