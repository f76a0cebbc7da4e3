"""Reading sets of tags and numbers from labels as people write them.

A format rewrites a label in the one form that the rest of the package reads: tags as a JSON list, a number as Python
prints it.
"""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from ..common.errors import UsageError
from .classes import MISSING_VALUES, joined_labels
from .image_set import SEVERAL
from .sources.annotations import class_name, listed

MAX_TAGS = 5000
NUMBER = re.compile(r"([$€£¥]?) ?([-+]?[\d.,\s']*\d\.?(?:[eE][-+]?\d+)?)\s?([^-+()\d\s.,]{0,4})")  # with a unit
GROUPED = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})+({1}\d*)?"  # in thousands, before a decimal mark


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
