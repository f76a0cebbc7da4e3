"""A table row's annotations other than its label: the time span of its video, its captions, its verb and nouns."""

import ast
import json
import math
import re
import warnings
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...common.errors import UsageError
from ..image_set import Description, ImageSet, Span, label_name
from ..settings import DataSettings
from .columns import find_column, plain_name

CAPTION_NAMES = ("text", "caption", "captions", "texts", "narration", "sentence", "sentences", "description", "txt")
VERB_NAMES = ("verbclass", "verb")
NOUN_NAMES = ("allnounclasses", "nounclasses", "allnouns", "nouns", "nounclass", "noun")
_UNITS = ("second", "seconds", "sec", "s", "timestamp", "time", "")
START_NAMES = tuple(f"start{unit}" for unit in _UNITS)
END_NAMES = tuple(f"{word}{unit}" for unit in _UNITS for word in ("end", "stop"))
QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+["]"""


@dataclass(frozen=True)
class Annotations:
    """The names of the columns that hold captions, verbs, nouns, and start and end times."""

    captions: tuple[str, ...] = ()
    verb: str | None = None
    nouns: str | None = None
    start: str | None = None
    end: str | None = None

    @classmethod
    def find(cls, columns: Collection[str], settings: DataSettings) -> "Annotations":
        start = end = None
        if settings.is_video and settings.spans:
            start, end = (find_column(columns, None, names, "") for names in (START_NAMES, END_NAMES))
            if not (start or end) and (frames := find_column(columns, None, ("startframe",), "")):
                raise UsageError(
                    f"The column {frames!r} counts frames, and spans are read in seconds. Add `start` and `end` "
                    "columns, or pass --data.spans false if each file is already cut to its span."
                )
        if not settings.reads_captions:
            return cls(start=start, end=end)
        stems = {name: plain_name(name).rstrip("0123456789") for name in columns}
        usual = next((name for name in CAPTION_NAMES if name in stems.values()), None)
        named = find_column(columns, settings.caption_column, (), "caption_column")
        numbered = [name for name, stem in stems.items() if stem == usual]
        verb = find_column(columns, settings.verb_column, VERB_NAMES, "verb_column")
        nouns = find_column(columns, settings.noun_column, NOUN_NAMES, "noun_column")
        return cls((named,) if named else tuple(numbered), verb, nouns, start, end)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (*self.captions, self.verb, self.nouns, self.start, self.end))))

    def attach(self, images: ImageSet, table: Mapping[str, Sequence[Any]]) -> None:
        """Set the spans and descriptions of `images` from `table`, which has one row for each image."""

        def rows() -> Iterator[dict[str, Any]]:
            names = self.columns
            return (dict(zip(names, cells, strict=True)) for cells in zip(*map(table.__getitem__, names), strict=True))

        if self.start or self.end:
            images.spans = [self.span(row) for row in rows()]
        if self.captions:
            images.descriptions = [self.description(row) or Description(()) for row in rows()]

    def span(self, row: Mapping[str, Any]) -> Span | None:
        start, end = (_seconds(row.get(column), column) if column else None for column in (self.start, self.end))
        return None if start is None and end is None else (start or 0.0, math.inf if end is None else end)

    def description(self, row: Mapping[str, Any]) -> Description | None:
        if not self.captions:
            return None
        captions = captions_in([caption for column in self.captions for caption in listed(row.get(column))])
        nouns = listed(row.get(self.nouns or ""))
        if len(nouns) == 1 and isinstance(nouns[0], str):
            nouns = re.split("[,;|]", nouns[0])
        verb = class_name(row.get(self.verb or ""))
        return Description(captions, verb, frozenset(filter(None, map(class_name, nouns))))


def class_name(cell: Any) -> str | None:
    """Normalise a class name. A spreadsheet writes the class 3 as 3.0 or 3,00 once its column has a gap or a format."""
    name = label_name(cell)
    return name and re.sub(r"^(\d+)[.,]0{1,2}$", r"\1", name)


def captions_in(cell: Any) -> tuple[str, ...]:
    """The distinct non-empty captions in a cell that holds one or a list, with their white space normalised."""
    texts = (
        label_name(each.get("raw") or each.get("text") if isinstance(each, dict) else each) for each in listed(cell)
    )
    return tuple(dict.fromkeys(" ".join(text.encode(errors="replace").decode().split()) for text in texts if text))


def in_text_file(text: str) -> Description:
    """Parse the text file that lies beside a sample. Each line is a caption."""
    return Description(captions_in(text.splitlines()))


def merged_rows(images: ImageSet, keys: Sequence[Hashable]) -> list[bool]:
    """Merge the captions of rows with the same sample into its first row, and return whether each row is kept.

    Otherwise one of the rows could be trained on and another held out.
    """
    descriptions, is_left = list(images.descriptions or ()), [True] * len(images)
    first_rows: dict[tuple[Any, ...], int] = {}
    for row, own in enumerate(descriptions):
        key = (keys[row], images.span(row), own.verb, own.nouns)
        if own.captions and (first := first_rows.setdefault(key, row)) != row:  # An empty row stays, to be reported.
            descriptions[first] = own._replace(
                captions=tuple(dict.fromkeys(descriptions[first].captions + own.captions))
            )
            is_left[row] = False
    images.descriptions = descriptions
    return is_left


def listed(cell: Any) -> list[Any]:
    """Parse a cell as a list: JSON, or as Python or NumPy (with no commas) prints it. Any other value is one item."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(cell))
        if re.fullmatch(r"[\d\s.,]*", cell[1:-1]):
            return cell[1:-1].replace(",", " ").split()
        if not re.sub(QUOTED, "", cell[1:-1]).replace(",", "").strip():
            with suppress(ValueError, SyntaxError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of stray backslashes
                return [ast.literal_eval(text) for text in re.findall(QUOTED, cell)]
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def _seconds(cell: Any, column: str) -> float | None:
    """Parse a time such as 83.5, "83,5" or "00:01:23.5" to seconds."""
    if (text := label_name(cell)) is None:
        return None
    with suppress(ValueError):
        parts = [float(part) for part in text.replace(",", ".").split(":")]
        if len(parts) <= 3 and all(map(math.isfinite, parts)):
            return sum(part * 60**place for place, part in enumerate(reversed(parts)))
    raise UsageError(f"The column {column!r} holds {text[:40]!r}, which is no time. Give seconds, or HH:MM:SS.ff.")
