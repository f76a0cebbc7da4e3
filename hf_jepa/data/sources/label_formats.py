"""Labels as people write them: telling classes from sets of tags and from measurements, and reading those two.

A format rewrites a label in the one form that the rest of the package reads: tags as a JSON list, a number as Python
prints it.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...common.errors import UsageError
from ..table import SEVERAL, UNLABELLED, SampleTable
from .columns import class_name, listed
from .matching import folded

INTEGER = re.compile(r"[-+]?\d{1,18}")
FRACTION = re.compile(r"[$€£¥~<>]?[-+]?(\d[\d,. ]*)?[.,]\d+([eE][-+]?\d+)? ?\D{0,4}")  # perhaps with a unit
INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\u200b]")  # a terminal's colours, padding, and zero-width spaces
MISSING_VALUES = ("na", "n/a", "#n/a", "nan", "null", "?")
NUMERIC_SHARE = 0.9  # The rest may be "n/a" and the like.
MAX_GRADES = 20  # Grades such as 1.5 and 2.5 are classes.
FEW_VALUES = 5
UNREPEATED_SHARE = 0.75
MAX_TAGS = 5000
NUMBER = re.compile(r"([$€£¥]?) ?([-+]?[\d.,\s']*\d\.?(?:[eE][-+]?\d+)?)\s?([^-+()\d\s.,]{0,4})")  # with a unit
GROUPED = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})+({1}\d*)?"  # in thousands, before a decimal mark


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


def label_counts(sets: Iterable[SampleTable]) -> Counter[str]:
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


def is_hierarchy(names: Collection[str], separator: str) -> bool:
    """Whether `names` could be paths in a tree, as `Animalia;Chordata;Aves` is: a part always follows the same ones."""
    if separator in ("", SEVERAL):
        return False
    paths = [tuple(part.strip() for part in name.split(separator)) for name in names]
    places = {(part, path[:depth]) for path in paths for depth, part in enumerate(path)}
    return len(places) == len({part for part, _ in places})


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


@dataclass(frozen=True)
class TagFormat:
    separators: str  # any of which parts a cell
    is_multi_hot: bool  # whether a label is a list with a 0 or a 1 for each tag

    @classmethod
    def find(cls, labels: Collection[str]) -> "TagFormat":
        lists = [listed(label) for label in labels]
        are_flags = all(str(each) in ("0", "1", "0.0", "1.0", "True", "False") for cells in lists for each in cells)
        is_multi_hot = are_flags and len(set(map(len, lists))) == 1 and len(lists[0]) > 1
        plain = [part for label in labels if not is_list(label) for part in label.split(SEVERAL)]
        if not plain or max(map(len, lists)) > 1 or any(re.search("[;|]", label) for label in labels):
            # Then a comma is part of a tag.
            return cls(";|", is_multi_hot)
        joined = joined_labels(plain)
        return cls(joined.separator if joined else ";|,", is_multi_hot)

    def __call__(self, label: str) -> str:
        if self.is_multi_hot:
            tags = [number for number, flag in enumerate(listed(label)) if flag == "True" or float(flag)]
            return json.dumps(list(map(str, tags)))
        parts = [
            tag
            for row in label.split(SEVERAL)
            for tag in (listed(row) if is_list(row) else re.split(f"[{re.escape(self.separators)}]", row))
        ]
        return json.dumps(sorted(set(filter(None, map(class_name, parts)))), ensure_ascii=False)


@dataclass(frozen=True)
class NumberFormat:
    decimal_mark: str
    unit: str

    @classmethod
    def find(cls, labels: Collection[str]) -> "NumberFormat":
        matches = list(filter(None, map(number_in, labels)))
        with_commas = [match[2] for match in matches if "," in match[2]]
        has_decimal_commas = not all(re.fullmatch(GROUPED.format(",", r"\."), digits) for digits in with_commas)
        if with_commas and not has_decimal_commas and not any("." in match[2] for match in matches):
            raise UsageError(
                f"The comma in the label {with_commas[0]} may mark thousands or decimals. Write numbers like 1234.5."
            )
        unit = next(filter(None, (match[1] + match[3] for match in matches)), "")
        return cls("," if has_decimal_commas else ".", unit)

    def __call__(self, label: str) -> str | None:
        if label.casefold() in MISSING_VALUES:
            return None
        if SEVERAL in label:
            raise UsageError(f"A sample has several numbers, {label.replace(SEVERAL, ' and ')[:60]}. Keep one row.")
        match = number_in(label)
        if match and (unit := match[1] + match[3]) and unit != self.unit:
            raise UsageError(f"The labels are in {self.unit} and in {unit}, as {label!r} is. Use one unit.")
        digits, thousands = re.sub(r"[\s']", "", match[2]) if match else "", ".,".replace(self.decimal_mark, "")
        if re.fullmatch(GROUPED.format(re.escape(thousands), re.escape(self.decimal_mark)), digits):
            digits = digits.replace(thousands, "")
        try:
            number = float(digits.replace(self.decimal_mark, "."))
        except ValueError:
            number = math.nan
        if not abs(number) < 1e18:  # Its square must fit in a float32.
            raise UsageError(f"The label {label[:60]!r} is no usable number. Correct it, or leave its cell empty.")
        return repr(number)


def is_list(label: str) -> bool:
    return listed(label) != [label]


def number_in(label: str) -> re.Match[str] | None:
    return NUMBER.fullmatch(label.replace("\N{MINUS SIGN}", "-"))
