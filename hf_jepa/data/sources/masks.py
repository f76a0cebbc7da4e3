"""Telling segmentation masks from the images that they annotate."""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from ..formats import has_image_suffix
from .matching import stem

MASK_WORD = r"masks?|labels?|annotations?|segmentations?|segs?|trimaps?|gt|ground[ _-]?truths?"
IMAGE_WORD = r"images?|imgs?|photos?|pictures?|pics|rgb|inputs?"
MASK_NAME = re.compile(
    rf"(?i)(?:(?P<before>.+)[ _.-])?(?:{MASK_WORD})(?(before)(?:[ _-]?\d)?)|(?:{MASK_WORD})[ _.-](?P<after>.+)"
)
PLAINLY_MASKS = r"(?i)masks?|segmentations?|gt|ground[ _-]?truths?"  # beside `images/`, whatever they look like
NEGATION = r"no|non|not|without"
MAX_FOLDERS_BESIDE = 20  # More are classes or cases.
FILES_LOOKED_AT = 5
SIDE_LOOKED_AT = 64
MAX_PIXELS_LOOKED_AT = 50_000_000
MASK_COLOURS, MASK_COVER = 8, 0.9  # A mask's few commonest colours cover nearly all of it.

MASKS, MASKS_NOTE = "masks", "Masks such as"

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
        named = {file: image for file in files if (image := image_of_mask(file))} if may_be_named else {}
        stems = {image_stem(file) for file in files if file not in named} if named else set()
        beside_their_images = {file for file, image in named.items() if image in stems}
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
    images = [file for files in by_folder.values() for file in files if file not in alike and file not in masks]
    # Among drawings or flat colours, having few colours shows nothing.
    return masks | alike if alike and images and not _look_like_masks(images, fetch) else masks


def masks_note(masks: set[str]) -> str:
    return (
        f"{MASKS_NOTE} {min(masks)} are left out of the samples, and serve only for scores. If they are ordinary "
        "images, name all the files in a list."
    )


def image_of_mask(name: str) -> str | None:
    """The stem of the image that `name` annotates, if it is named like a mask."""
    match = MASK_NAME.fullmatch(stem(name.rpartition("/")[2]))
    return (match["before"] or match["after"] or "image").lower() if match else None


def mask_folder(folder: str) -> str:
    """The deepest folder on the path `folder` that is named for masks, or ""."""
    while folder and not is_named_for_masks(folder):
        folder = folder.rpartition("/")[0]
    return folder


def image_stem(name: str) -> str:
    return re.sub(rf"[ _.-]({IMAGE_WORD})$|^({IMAGE_WORD})[ _.-]", "", stem(name.rpartition("/")[2]).lower())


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
    looked_at = files[:: max(1, len(files) // FILES_LOOKED_AT)][:FILES_LOOKED_AT]
    return sum(_has_few_colours(file, fetch, or_grey) for file in looked_at) > len(looked_at) / 2


def _has_few_colours(name: str, fetch: Fetch, or_grey: bool) -> bool:
    with suppress(Exception):  # An unreadable file is reported when it is read as data.
        stored = fetch(name)
        with Image.open(io.BytesIO(stored) if isinstance(stored, bytes) else stored) as image:
            if image.width * image.height <= MAX_PIXELS_LOOKED_AT:
                pixels = np.asarray(image.resize((SIDE_LOOKED_AT, SIDE_LOOKED_AT), Image.Resampling.NEAREST))
                colours, counts = np.unique(pixels.reshape(SIDE_LOOKED_AT**2, -1), axis=0, return_counts=True)
                is_grey = (colours[:, :3] == colours[:, :1]).all()
                return bool((or_grey and is_grey) or np.sort(counts)[-MASK_COLOURS:].sum() >= MASK_COVER * counts.sum())
    return False
