"""Telling segmentation masks from the images that they annotate, and giving each image its mask."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...common.errors import UsageError
from ..decoding import open_file
from ..formats import has_image_suffix
from ..settings import OFF, DataSettings
from ..table import Fetched, SampleTable
from .files import Listing
from .matching import IMAGE_WORD, MASK_WORD, masks_of_images, name_words, stem
from .source import Source, folder_classes

MASK_NAME = re.compile(rf"(?i).+[ _.-]({MASK_WORD})([ _-]?\d)?|(?!ann\b|ann_)({MASK_WORD})([ _.-].+)?")
PLAINLY_MASKS = r"(?i)masks?|segmentations?|gt|ground[ _-]?truths?"  # beside `images/`, whatever they look like
NEGATION = r"no|non|not|without"
MAX_FOLDERS_BESIDE = 20  # More are classes or cases.
FILES_LOOKED_AT = 5
SIDE_LOOKED_AT = 64
MAX_PIXELS_LOOKED_AT = 50_000_000
MASK_COLOURS, MASK_COVER = 8, 0.9  # A mask's few commonest colours cover nearly all of it.

MASKS, MASKS_NOTE = "masks", "Masks such as"
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")
JPEG_NOISE, JPEG_MASK_COVER = 32, 0.97
PAIRED_SHARE = 0.8
FOLDERS_ABOVE = 2  # `test/crack` of the MVTec layout is two below the folder that holds its `ground_truth`

Fetch = Callable[[str], Path | bytes]


def find_masks(names: Sequence[str], fetch: Fetch) -> set[str]:
    """The `names` that are masks: `a_mask.png` beside `a.png`, or those in `masks/` beside `images/`.

    `mask` may also be a class. So where the names leave a doubt, a few of the files are looked at.
    """
    by_folder: dict[str, list[str]] = {}
    for name in filter(has_image_suffix, names):
        by_folder.setdefault(name.rpartition("/")[0], []).append(name)
    masks: set[str] = set()
    likely: dict[str, list[str]] = {}  # masks unless they are colour photographs; keyed as `suspects` is
    suspects: dict[str, list[str]] = {}  # by the name of their folder of masks, or "" if only their own names tell
    subfolders = _subfolders(by_folder)
    for folder, files in by_folder.items():
        may_be_named = re.search(MASK_WORD, " ".join(files).lower())  # One search spares most folders the rest.
        named = [file for file in files if is_named_like_a_mask(file)] if may_be_named else []
        others = sorted(set(files) - set(named)) if named else []
        beside_their_images = {named[mask] for own in masks_of_images(others, named).values() for mask in own}
        likely.setdefault("", []).extend(sorted(beside_their_images))
        if (place := mask_folder(folder)) and _is_beside_images(place, subfolders):
            name = place.rpartition("/")[2]
            if re.fullmatch(PLAINLY_MASKS, name):
                masks.update(files)
            else:
                likely.setdefault(name, []).extend(files)
        elif doubtful := [file for file in (files if place else named) if file not in beside_their_images]:
            suspects.setdefault(place.rpartition("/")[2], []).extend(doubtful)

    masks |= {file for files in likely.values() if _look_like_masks(files, fetch, or_grey=True) for file in files}
    alike = {file for files in suspects.values() if _look_like_masks(files, fetch) for file in files}
    if left_out := alike | masks:
        by_folder = {
            folder: own
            for folder, files in by_folder.items()
            if (own := [file for file in files if file not in left_out])
        }
    for branches in (
        folder_classes([f"{folder}/" for folder in by_folder]),
        [folder.rpartition("/")[2] for folder in by_folder],
    ):
        masks |= _in_parallel_folders(list(by_folder.values()), branches, fetch)
    images = [file for files in by_folder.values() for file in files if file not in masks] if alike else []
    # Among drawings or flat colours, having few colours shows nothing.
    if alike and (not images or _look_like_masks(images, fetch)):
        return masks
    return masks | alike


def _in_parallel_folders(folders: list[list[str]], branch_of: list[str], fetch: Fetch) -> set[str]:
    """The files of a folder of any name that are drawn in areas, each for a picture of its name and size elsewhere."""
    branches: dict[str, list[str]] = {}
    masks: set[str] = set()
    if not 1 < len(set(branch_of)) <= MAX_FOLDERS_BESIDE:
        return masks
    for files, branch in zip(folders, branch_of, strict=True):
        branches.setdefault(branch, []).extend(files)
    for branch, files in branches.items():
        if not any(_has_few_colours(_areas(fetch, file)[1]) for file in _a_few(files)):
            continue
        pictures = [name for other, own in branches.items() if other != branch for name in own]
        pairs = [(pictures[image], files[own[0]]) for image, own in masks_of_images(pictures, files).items()]
        fits = [_outlines(fetch, *pair) for pair in _a_few(pairs)]
        if len(pairs) >= PAIRED_SHARE * len(files) and sum(fits) > len(fits) / 2:
            masks.update(files)
    return masks


def with_masks(
    table: SampleTable, paths: Sequence[str], masks: Iterable[str], listing: Listing, settings: DataSettings
) -> SampleTable:
    """Give each row of `table` its mask. `paths` are the rows' own, and like `masks` are relative to the listing."""
    chosen = sorted(mask for mask in masks if (settings.mask_name or "").casefold() in mask.casefold())
    # The files in a folder that is named for one image are the parts of its mask.
    stems, places = {name_words(path) for path in paths}, {part for path in paths for part in path.split("/")[:-1]}
    parts: dict[str, list[str]] = {}
    for mask in chosen:
        folder = mask.rpartition("/")[0]
        is_part = name_words(folder) and name_words(folder) in stems and folder.rpartition("/")[2] not in places
        parts.setdefault(folder if is_part else mask, []).append(mask)
    names, column = list(parts), list[Any]([None] * len(table))
    for image, own in masks_of_images(paths, names).items():
        fetchers = [listing.fetcher(mask) for mask in parts[names[own[0]]]]
        column[image] = fetchers[0] if len(fetchers) == 1 else partial(_fetch_all, fetchers)
        if len(own) > 1:
            column[image] = Fetched(_several_masks(paths[image], names[own[0]], names[own[1]]))
    return table.with_columns(mask=column)


def with_masks_beside(table: SampleTable, source: Source) -> SampleTable:
    """If a folder or a list of images came without masks, look for them in folders such as `masks` beside it."""
    folder = Path(source.location).expanduser().absolute()
    if table.has("mask") or source.settings.mask_name == OFF or not folder.exists():
        return table
    for root in folder.parents[: FOLDERS_ABOVE if folder.is_dir() else 1]:
        beside = [each for each in root.glob("*/") if is_named_for_masks(each.name) and not folder.is_relative_to(each)]
        masks = []
        for each in beside:  # Outside the data, a name alone shows too little.
            names = [f"{each.name}/{name}" for name in Listing.of_folder(each, source).names if has_image_suffix(name)]
            if (root == folder.parent or re.fullmatch(f"(?i){MASK_WORD}", each.name)) and _look_like_masks(
                names, root.joinpath, or_grey=True
            ):
                masks += names
        if masks and folder.is_dir():
            # Other folders have pictures of the same names, whose masks must not be taken for this one's.
            inner = (
                each for each in root.glob("*/*/") if each.parent not in beside and not each.is_relative_to(folder)
            )
            own = {*folder.parts, *(each.name for each in folder.glob("*/"))}
            others = {each.name for each in (*root.glob("*/"), *inner)} - own
            masks = [mask for mask in masks if others.isdisjoint(mask.split("/")[1:-1])]
        paths = [os.path.relpath(file or folder, root) for file in table.files()] if masks else []
        paired = with_masks(table, paths, masks, Listing(root, []), source.settings)
        if paired.has("mask"):
            return paired
    return table


def masks_note(masks: set[str]) -> str:
    return (
        f"{MASKS_NOTE} {min(masks)} are left out of the samples, and serve only for scores. If they are ordinary "
        f"images, pass --data.mask_name {OFF}."
    )


def _several_masks(image: str, first: str, second: str) -> UsageError:
    word = next((part for part in re.split(r"[/_. -]", first) if part not in second), first)
    return UsageError(
        f"{image} has several masks, such as {first} and {second}. Choose them by a part of their paths, as in "
        f"--data.mask_name {word}."
    )


def _fetch_all(fetchers: list[Callable[[], Any]]) -> list[Any]:
    return [fetch() for fetch in fetchers]


def is_named_like_a_mask(name: str) -> bool:
    return MASK_NAME.fullmatch(stem(name.rpartition("/")[2])) is not None


def mask_folder(folder: str) -> str:
    """The deepest folder on the path `folder` that is named for masks, or ""."""
    while folder and not is_named_for_masks(folder):
        folder = folder.rpartition("/")[0]
    return folder


def _has_word(folder: str, word: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W\d_]+", " ", folder.rpartition("/")[2])
    return re.search(rf"(?i)\b({word})\b", spaced) is not None


def is_named_for_masks(folder: str) -> bool:
    return _has_word(folder, MASK_WORD) and not _has_word(folder, NEGATION)


def _subfolders(folders: Iterable[str]) -> dict[str, set[str]]:
    """The names of the folders directly inside each folder on the paths `folders`."""
    inside: dict[str, set[str]] = {}
    for folder in folders:
        while folder:
            folder, _, name = folder.rpartition("/")
            inside.setdefault(folder, set()).add(name)
    return inside


def _is_beside_images(place: str, subfolders: dict[str, set[str]]) -> bool:
    """Whether the folders beside `place`, other than masks, are all named for images, and so are not classes."""
    beside = subfolders[place.rpartition("/")[0]]
    if _has_word(place, IMAGE_WORD) or len(beside) > MAX_FOLDERS_BESIDE:
        return False
    others = [name for name in beside if not is_named_for_masks(name)]
    return bool(others) and all(_has_word(name, IMAGE_WORD) and not _has_word(name, MASK_WORD) for name in others)


def _look_like_masks(files: list[str], fetch: Fetch, or_grey: bool = False) -> bool:
    """Whether most of a few `files` have few colours. `or_grey` also admits masks with soft edges."""
    looked_at = [_thumbnail(fetch, file)[1] for file in _a_few(files)]
    return sum(_has_few_colours(pixels, or_grey) for pixels in looked_at) > len(looked_at) / 2


def _a_few(things: list[Any]) -> list[Any]:
    return things[:: max(1, len(things) // FILES_LOOKED_AT)][:FILES_LOOKED_AT]


def _has_few_colours(pixels: np.ndarray | None, or_grey: bool = False) -> bool:
    if pixels is None:
        return False
    colours, counts = np.unique(pixels.reshape(SIDE_LOOKED_AT**2, -1), axis=0, return_counts=True)
    is_grey = (colours[:, :3] == colours[:, :1]).all()
    return bool((or_grey and is_grey) or np.sort(counts)[-MASK_COLOURS:].sum() >= MASK_COVER * counts.sum())


def _outlines(fetch: Fetch, picture: str, mask: str) -> bool:
    """Whether `mask` could be that of `picture`: it has its size, and shows areas rather than lines or one colour."""
    (size, pixels), (mask_size, areas) = _thumbnail(fetch, picture), _areas(fetch, mask)
    if areas is None or not _has_few_colours(areas) or size != mask_size or _has_few_colours(pixels):
        return False
    _, numbers, counts = np.unique(
        areas.reshape(SIDE_LOOKED_AT**2, -1), axis=0, return_inverse=True, return_counts=True
    )
    grid = numbers.reshape(SIDE_LOOKED_AT, SIDE_LOOKED_AT)
    is_drawn, is_inside = (
        grid[1:, 1:] != counts.argmax(),
        (grid[1:, 1:] == grid[:-1, 1:]) & (grid[1:, 1:] == grid[1:, :-1]),
    )
    return bool((is_drawn & is_inside).sum() > 0.7 * is_drawn.sum())


def _areas(fetch: Fetch, name: str) -> tuple[tuple[int, int] | None, np.ndarray | None]:
    """The `_thumbnail` of what may be a mask. Only black and white survive JPEG, and they lose its noise here."""
    size, pixels = _thumbnail(fetch, name)
    if pixels is None or not name.lower().endswith(LOSSY_SUFFIXES):
        return size, pixels
    is_black_or_white = (pixels < JPEG_NOISE) | (pixels > 255 - JPEG_NOISE)
    return size, pixels > 127 if is_black_or_white.mean() > JPEG_MASK_COVER else None


def _thumbnail(fetch: Fetch, name: str) -> tuple[tuple[int, int] | None, np.ndarray | None]:
    """An image's size, and some of its pixels."""
    with suppress(Exception), open_file(fetch(name)) as file:  # An unreadable file is reported when it is read as data.
        image = Image.open(file)
        if image.width * image.height <= MAX_PIXELS_LOOKED_AT:
            return image.size, np.asarray(image.resize((SIDE_LOOKED_AT, SIDE_LOOKED_AT), Image.Resampling.NEAREST))
    return None, None
