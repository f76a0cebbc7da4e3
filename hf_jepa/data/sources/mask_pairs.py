"""Finding the segmentation mask that belongs to each image."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from ...common.errors import UsageError
from ..formats import has_image_suffix
from ..image_set import ImageSet, Subset
from ..overlap import shared_rows
from ..streams import Fetched
from .folders import list_files
from .masks import IMAGE_WORD, MASK_WORD, image_of_mask, image_stem, is_named_for_masks

FOLDERS_ABOVE = 2  # `test/crack` of the MVTec layout is two below the folder that holds its `ground_truth`

Masks = list[Callable[[], Any] | None]


def paired_masks(images: Sequence[str], masks: Collection[str], fetch: Callable[[str], Any]) -> Masks | None:
    """Return a function for each of `images` that fetches its mask, or None for one that has none. All are paths.

    A mask has its image's name. If several images share that, it also has the image's folders, or all but `test`.
    """
    if not masks:
        return None
    by_stem: dict[str, list[str]] = {}
    for mask in sorted(masks):
        by_stem.setdefault(image_of_mask(mask) or image_stem(mask), []).append(mask)
    by_place: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for stem, namesakes in by_stem.items():
        for mask in namesakes:
            by_place.setdefault((stem, _place(mask)), []).append(mask)
    stem_of = {image: image_stem(image) for image in images}
    if by_stem.keys().isdisjoint(stem_of.values()):  # as in `7_sat.jpg` beside `7_mask.png`
        stem_of = {image: re.sub(r"[ _.-][a-z]+$", "", stem) for image, stem in stem_of.items()}
    stems = Counter(stem_of.values())
    in_place = {mask for image in images for mask in by_place.get((stem_of[image], _place(image)), ())}

    def mask_of(image: str) -> Callable[[], Any] | None:
        stem, place = stem_of[image], _place(image)
        elsewhere = (
            by_stem.get(stem) if stems[stem] == 1 else by_place.get((stem, tuple(w for w in place if w != "test")))
        )
        found = by_place.get((stem, place)) or [mask for mask in elsewhere or () if mask not in in_place]
        if len(found) > 1:
            return Fetched(UsageError(f"{image} has several masks, such as {found[0]} and {found[1]}. Keep one."))
        return partial(fetch, found[0]) if found else None

    return list(map(mask_of, images))


def share_masks(images: ImageSet, listed: list[ImageSet]) -> None:
    """Give the masks of `images` to those of the `listed` sets that name the same files, and have no masks."""
    for each in listed if images.masks else ():
        if not each.has_masks:
            rows = shared_rows(each, images)
            each.masks = [images.mask(rows[row]) if row in rows else None for row in range(len(each))]


def with_masks_beside(images: ImageSet, location: str) -> ImageSet:
    """If a folder or a list of images came without masks, look for them in folders such as `masks` beside it."""
    folder = Path(location).expanduser().absolute()
    if images.has_masks or not folder.exists():
        return images
    for root in folder.parents[: FOLDERS_ABOVE if folder.is_dir() else 1]:
        beside = [each for each in root.glob("*/") if is_named_for_masks(each.name) and not folder.is_relative_to(each)]
        masks = [
            f"{each.name}/{name}" for each in beside for name in list_files(each, Counter()) if has_image_suffix(name)
        ]
        names = [os.path.relpath(images.file(row) or folder, root) for row in range(len(images))]
        places = {*map(_place, names), *(tuple(word for word in _place(name) if word != "test") for name in names)}
        if any(found := paired_masks(names, [mask for mask in masks if _place(mask) in places], root.joinpath) or []):
            images = Subset(images, range(len(images)))
            images.masks = found
            break
    return images


def _place(path: str) -> tuple[str, ...]:
    return _words(path.rpartition("/")[0])


@cache
def _words(folder: str) -> tuple[str, ...]:
    """The words in a path, but for those that say whether it holds images or masks."""
    spaced = re.sub(r"[\W_]+", " ", folder.lower())
    return tuple(re.sub(rf"\b({MASK_WORD}|{IMAGE_WORD})\b", " ", spaced).split())
