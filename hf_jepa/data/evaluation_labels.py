"""Scoring a run whose only labels are those of its evaluation data."""

import os
from itertools import accumulate

from .classes import class_names
from .image_set import ImageSet, Joined, Subset
from .overlap import relabelled, shared_rows
from .settings import DataSettings
from .sources.lists import LIST_SUFFIXES
from .sources.matching import FileIndex
from .sources.source import Source


def labelled_by(
    source: Source, evaluation: ImageSet, heads: list[ImageSet], settings: DataSettings, notes: list[str]
) -> tuple[list[ImageSet], ImageSet | None]:
    """Label training images that have no classes of their own from `source`, if it is a table of some of them.

    Return them, and what is still to be held out. That is nothing if the table has no held-out rows.
    """
    table = source.splits.get(source.default_split)
    is_list = source.location.lower().endswith(LIST_SUFFIXES) and source.location not in settings.train
    train = Joined.of([("", head) for head in heads])
    if (
        not isinstance(table, ImageSet)
        or not (is_list or not train.labels)
        or not _lacks_classes_for(train, evaluation, settings)
    ):
        return heads, evaluation
    labels, is_inside = _labels_for(train, table)
    if not labels or (table is evaluation and not is_inside):
        return heads, evaluation
    unmatched = sum(table.label(row) is not None for row in range(len(table))) - len(labels)
    notes.append(
        f"{source.location} labels {len(labels):,} of the training {settings.noun} for the scores. Pretraining sees "
        f"those {settings.noun}, but not their labels."
        + f" Its other {unmatched:,} rows are not used."
        * bool(unmatched)
    )
    train = relabelled(train, labels)
    labelled_heads: list[ImageSet] = []
    for head, end in zip(heads, accumulate(map(len, heads)), strict=True):
        own = Subset(head, range(len(head)))
        own.labels = Subset(train, range(end - len(head), end)).labels
        labelled_heads.append(own)
    return labelled_heads, None if table is evaluation else evaluation


def _labels_for(train: ImageSet, labelled: ImageSet) -> tuple[dict[int, str], bool]:
    """The labels that `labelled` gives to rows of `train`, and whether all its files that exist are in `train`.

    A row that names no file on disk is looked up among the training images, which may be in an archive.
    """
    rows = shared_rows(labelled, train)
    elsewhere = [row for row in range(len(labelled)) if row not in rows and labelled.label(row)]
    missing = [row for row in elsewhere if _is_missing(labelled.file(row))]
    if missing:
        index = FileIndex([str(train.id(row)) for row in range(len(train))])
        matches = index.match([str(labelled.id(row)) for row in missing], [[labelled.label(row)] for row in missing])
        rows = {row: found[0] for row, found in zip(missing, matches, strict=True) if len(found) == 1} | rows
    labels = {own: label for row, own in rows.items() if (label := labelled.label(row))}
    return labels, len(missing) == len(elsewhere)


def _lacks_classes_for(train: ImageSet, evaluation: ImageSet, settings: DataSettings) -> bool:
    """Whether the training images, less those that are to be scored, have no class to score `evaluation` by."""
    scored = shared_rows(train, evaluation)
    own = {train.label(row) for row in range(len(train)) if row not in scored} if train.labels else set()
    if not settings.has_classes:  # Numbers and sets of tags need not recur.
        return bool(class_names(evaluation)) and len(own - {None}) < 2
    return bool(wanted := class_names(evaluation)) and wanted.isdisjoint(own)


def _is_missing(file: str | None) -> bool:
    return file is not None and "://" not in file and not os.path.lexists(file)
