"""Counting classes, and telling them from sets of tags and from measurements."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from .image_set import SEVERAL, UNLABELLED, ImageSet
from .sources.annotations import listed
from .sources.matching import folded

INTEGER = re.compile(r"[-+]?\d{1,18}")
FRACTION = re.compile(r"[$€£¥~<>]?[-+]?(\d[\d,. ]*)?[.,]\d+([eE][-+]?\d+)? ?\D{0,4}")  # perhaps with a unit
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\u200b]")  # a terminal's colours, padding, and zero-width spaces
MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "null", "?")
NUMERIC_SHARE = 0.9  # The rest may be "n/a" and the like.
MAX_GRADES = 20  # Grades such as 1.5 and 2.5 are classes.
FEW_VALUES = 5
UNREPEATED_SHARE = 0.75


class JoinedLabels(NamedTuple):
    example: str
    separator: str  # empty for a list in brackets


def why_no_classes(counts: Counter[str], place: str) -> str | None:
    """Say why labels that occur so often are no classes. None if they are."""
    if joined := joined_labels(counts):
        return f"{place} gives some samples several labels, such as {joined.example.replace(SEVERAL, ';')[:60]!r}"
    if are_measurements(counts, are_whole=True):
        return f"They look like measurements: {counts.total():,} of them have {len(counts):,} values"
    return None


def spelling_notes(counts: Counter[str]) -> list[str]:
    """Point out classes that look like slips. They are kept, because `a` and `A` may well be two."""
    notes = [
        f"{name!r} counts as a class. If it means no label, leave those cells empty."
        for name in counts
        if name.casefold() in MISSING_VALUES
    ]
    first_spellings: dict[str, str] = {}
    for name in counts:
        plain = " ".join(folded(INVISIBLE.sub("", name)).split()).rstrip(".")
        if (first := first_spellings.setdefault(plain, name)) != name:
            return [*notes, f"{first!r} and {name!r} count as two classes. If they are one, spell them alike."]
    return notes


def class_names(images: ImageSet | None) -> set[str]:
    """The classes that occur in `images`."""
    labels = images.labels if images else None
    return {labels.names[label] for label in np.unique(labels.ids) if label != UNLABELLED} if labels else set()


def labelled_rows(images: ImageSet) -> np.ndarray:
    return np.flatnonzero(images.labels.ids != UNLABELLED if images.labels else ())


def label_counts(sets: Iterable[ImageSet]) -> Counter[str]:
    """How often each label occurs. Those that are declared as classes are taken on trust, and left out."""
    counts = Counter[str]()
    for labels in (images.labels for images in sets):
        if labels and not labels.are_declared:
            ids, sizes = np.unique(labels.ids[labels.ids != UNLABELLED], return_counts=True)
            counts.update({labels.names[label]: int(size) for label, size in zip(ids, sizes, strict=True)})
    return counts


def joined_labels(names: Collection[str]) -> JoinedLabels | None:
    """One of `names` that is several labels. One name with a separator does not show that, unless its parts recur."""
    if explicit := next((name for name in names if len(listed(name)) > 1), None):
        return JoinedLabels(explicit, "")
    if explicit := next((name for name in names if SEVERAL in name), None):
        return JoinedLabels(explicit, SEVERAL)
    for separator in (";", "|", ",", "+", "/", " "):
        parts = {name: [part.strip().casefold() for part in name.split(separator) if part.strip()] for name in names}
        if separator in "+/" and any(len(set(each)) < len(each) for each in parts.values()):
            continue  # No tag comes twice, as a part of the grade 3+3 or the genotype WT/WT does.
        uses = Counter(part for each in parts.values() for part in set(each))
        compounds = {name: each for name, each in parts.items() if len(each) > 1}
        # In "apple, healthy" and "grape, healthy" each part keeps its place. A tag stands alone too, or moves.
        firsts = {each[0] for each in compounds.values()}
        laters = {part for each in compounds.values() for part in each[1:]}
        tags = {each[0] for each in parts.values() if len(each) == 1} | (firsts & laters)
        for name, each in compounds.items():
            recur = [uses[part] > 1 for part in each]
            if separator in ";|":
                is_several = any(recur) or len(compounds) > 1
            elif separator == " ":  # Ordinary names share words too, but have more words than there are names.
                is_several = tags.issuperset(each) and len(uses) < len(names)
            else:
                is_several = all(recur) and not tags.isdisjoint(each[1:])
            if is_several:
                return JoinedLabels(name, separator)
    return None


def are_measurements(counts: Counter[str], are_whole: bool) -> bool:
    """`are_whole` says that there are no other samples, so a label that is not repeated here is not repeated at all."""
    integers = [int(name) for name in counts if INTEGER.fullmatch(name)]
    fractions = [name for name in counts if FRACTION.fullmatch(name)]
    if len(counts) < FEW_VALUES or len(integers) + len(fractions) < NUMERIC_SHARE * len(counts):
        return False
    if fractions:
        return len(counts) > counts.total() / 2 or (len(counts) > MAX_GRADES and 1 in counts.values())
    is_unrepeated = len(counts) > max(MAX_GRADES, UNREPEATED_SHARE * counts.total())
    return are_whole and is_unrepeated and not are_class_numbers(integers)


def are_class_numbers(distinct: Collection[int]) -> bool:
    return min(distinct) in (0, 1) and max(distinct) <= len(distinct)
