"""Keeping a file from being counted twice, or from being both trained on and held out."""

import os
from collections.abc import Hashable, Sequence

import numpy as np

from ..common.errors import UsageError
from .image_set import ImageSet, Labels, Subset
from .settings import DataSettings
from .sources.source import Source, Split
from .sources.splits import HELD_OUT, REPEATED, split_named

ALSO_HELD_OUT = "files that are also held out"


def each_file_once(heads: list[ImageSet], sources: list[Source], settings: DataSettings) -> list[ImageSet]:
    """Remove the files that several sources share from all but one of their training sets, `heads`."""
    kept = without_repeats(heads)
    for source, before, after in zip(sources, heads, kept, strict=True):
        if settings.weights and not len(after):
            raise UsageError(f"Every file of {source.location} is in another source too. Leave it and its weight out.")
        source.skipped[REPEATED] += len(before) - len(after)
    return kept


def without_held_out(
    heads: list[ImageSet], splits: list[Split], sources: list[Source], evaluation: ImageSet | None, notes: list[str]
) -> list[ImageSet]:
    """Leave out of training the files that are also in the evaluation set, or in any source's held-out splits."""
    held_out = [
        split
        for source, trained in zip(sources, splits, strict=True)
        for name, split in source.splits.items()
        if split_named(name) in HELD_OUT and isinstance(split, ImageSet) and split not in (trained, evaluation)
    ]
    held_out += [evaluation] if evaluation else []
    shared = [
        list({row for images in held_out for row in shared_rows(head, images)}) if isinstance(split, ImageSet) else []
        for head, split in zip(heads, splits, strict=True)
    ]
    count = sum(map(len, shared))
    # Where most are shared, the user means to score on the training data.
    if 2 * count > sum(map(len, heads)):
        notes.append(f"{count:,} files are both trained on and held out. They stay, being most of the data.")
        return heads
    for source, rows in zip(sources, shared, strict=True):
        source.skipped[ALSO_HELD_OUT] += len(rows)
    return list(map(without_rows, heads, shared))


def shared_rows(images: ImageSet, others: ImageSet) -> dict[int, int]:
    """Map each row of `images` whose file is also in `others` to its row there."""
    other_files = _files(others)
    files = _files(images) if other_files else {}
    # Following links is slow, so only files of the same name are compared.
    names = set(map(_name, files.values())) & set(map(_name, other_files.values()))

    def identities(owner: ImageSet, own_files: dict[int, str]) -> dict[int, Hashable]:
        return {
            row: (file if "://" in file else os.path.realpath(file), owner.span(row))
            for row, file in own_files.items()
            if _name(file) in names
        }

    row_in_others = {identity: row for row, identity in identities(others, other_files).items()}
    return {row: row_in_others[key] for row, key in identities(images, files).items() if key in row_in_others}


def without_rows(images: ImageSet, rows: Sequence[int]) -> ImageSet:
    return Subset(images, np.setdiff1d(np.arange(len(images)), rows)) if rows else images


def relabelled(images: ImageSet, labels: dict[int, str]) -> ImageSet:
    """Give `labels` to those rows of `images`. Folder names that are none of these classes are dropped."""
    own = images.labels
    keeps_own = own and not (own.are_declared and set(own.names).isdisjoint(labels.values()))
    result = Subset(images, np.arange(len(images)))
    result.labels = Labels.from_values(
        labels.get(row, images.label(row) if keeps_own else None) for row in range(len(images))
    )
    return result


def without_repeats(sets: Sequence[ImageSet]) -> list[ImageSet]:
    """Keep a file that is in several `sets` only in the smallest, which may have been picked out to weigh more.

    Its label is that of a table rather than a folder, and any label rather than none.
    """
    kept = list(sets)
    with_files = [number for number, images in enumerate(sets) if len(images) and images.file(0)]
    by_size = sorted(with_files, key=lambda number: len(sets[number]))
    for place, large in enumerate(by_size):
        for small in by_size[:place]:
            if shared := shared_rows(kept[large], kept[small]):
                kept[small] = _with_labels_of(kept[small], kept[large], {row: own for own, row in shared.items()})
                kept[large] = without_rows(_with_labels_of(kept[large], kept[small], shared), list(shared))
    return kept


def _with_labels_of(images: ImageSet, others: ImageSet, shared: dict[int, int]) -> ImageSet:
    if not others.labels or (images.labels and (others.labels.are_declared or not images.labels.are_declared)):
        return images
    labels = {row: label for row, other in shared.items() if (label := others.label(other))}
    return relabelled(images, labels) if labels else images


def _files(images: ImageSet) -> dict[int, str]:
    return {row: file for row in range(len(images)) if (file := images.file(row))}


def _name(file: str) -> str:
    return file.rpartition("/")[2]
