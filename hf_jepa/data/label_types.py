"""Deciding whether labels are classes, sets of tags or numbers, and opening the data accordingly."""

import json
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

from ..common.errors import UsageError
from .settings import OFF, DataSettings, LabelType
from .sources.columns import listed
from .sources.label_formats import (
    FRACTION,
    INTEGER,
    MAX_GRADES,
    MAX_TAGS,
    NumberFormat,
    TagFormat,
    are_class_numbers,
    are_measurements,
    is_hierarchy,
    is_list,
    joined_labels,
    label_counts,
    number_in,
    spelling_notes,
)
from .sources.source import MissingColumn, Source
from .table import SEVERAL, SampleTable

TAG_COLUMNS = ("labels", "tags", "label")  # They are tried only where work cannot go on without labels.
SLIP_ROWS, SLIP_SHARE = 2, 0.2  # If no more rows than this give a file different labels, those may be mistakes.
WITHOUT_LABELS = f" Pretraining needs labels only for its scores, so --data.label_column {OFF} goes on without them."


class Opened(Protocol):
    @property
    def sources(self) -> list[Source]: ...

    @property
    def labelled(self) -> list[SampleTable]:
        """The tables whose labels will be used. For a stream, only its first samples."""

    @property
    def has_all_labels(self) -> bool:
        """Whether a label that is not repeated in those tables is not repeated at all."""

    def select(self) -> None:
        """Take those tables from the sources again."""


_Opened = TypeVar("_Opened", bound=Opened)


def open_labelled(open_all: Callable[[], _Opened], settings: DataSettings, needs_labels: bool) -> _Opened:
    """Call `open_all`, and settle `data.label_type`. Tags and numbers are then rewritten in their standard form."""
    opened = open_all()
    if needs_labels and settings.label_column is None and not _has_labels(opened):
        opened = _with_tag_column(open_all, settings) or open_all()
    counts, place = label_counts(opened.labelled), " or ".join(source.location for source in opened.sources)
    advice, notes = "" if needs_labels else WITHOUT_LABELS, opened.sources[0].notes
    if not settings.is_set("label_type"):
        are_sets = bool(counts) and all(map(is_list, counts)) and ("[]" in counts or "," in str(settings.label_column))
        settings.label_type = "multilabel" if are_sets else _label_type(counts, place, opened.has_all_labels, advice)

    if settings.label_type == "multiclass":
        if several := next((label for label in counts if SEVERAL in label), None):
            raise UsageError(f"{_several(place, several)} Keep one, or pass --data.label_type multilabel.{advice}")
        notes += spelling_notes(counts) + _number_notes(counts)
        return opened
    if settings.reads_captions:
        raise UsageError(f"Beside captions, labels must be classes. Pass --data.label_column {OFF}.")

    labels = counts or {name for table in opened.labelled for name in table.class_names()}
    rewrite = (TagFormat if settings.label_type == "multilabel" else NumberFormat).find(labels)
    for source in opened.sources:
        source.drop_repeats()
        source.rewrite_labels(rewrite)
    opened.select()
    notes += _reading_notes(
        opened.labelled, settings.label_type, sum(counts[label] for label in counts if not rewrite(label))
    )
    return opened


def _has_labels(opened: Opened) -> bool:
    return any(len(table.class_names()) > 1 for table in opened.labelled)


def _with_tag_column(open_all: Callable[[], _Opened], settings: DataSettings) -> _Opened | None:
    for column in TAG_COLUMNS:
        settings.label_column = column
        with suppress(MissingColumn):
            if _has_labels(opened := open_all()):
                return opened
    settings.label_column = None
    return None


def _label_type(counts: Counter[str], place: str, are_whole: bool, advice: str) -> LabelType:
    """The type that labels which occur so often plainly have. Where they could have either of two, it asks."""
    if joined := joined_labels(counts):
        repeated = sum(count for label, count in counts.items() if SEVERAL in label)
        if joined.separator == SEVERAL and repeated <= max(SLIP_ROWS, SLIP_SHARE * counts.total()):
            choices = "If that is a slip, keep one. If they are tags, pass --data.label_type multilabel."
            raise UsageError(f"{_several(place, joined.example)} {choices}{advice}")
        if joined.separator == "," and all(FRACTION.fullmatch(label) or INTEGER.fullmatch(label) for label in counts):
            raise UsageError(
                f"In {place}, {joined.example[:60]!r} may be several labels or one number. Say which: "
                f"--data.label_type multilabel or regression.{advice}"
            )
        if joined.separator in ("+", "/", " ") or is_hierarchy(counts, joined.separator):
            raise UsageError(
                f"In {place}, {joined.example[:60]!r} may be several labels or one class. Say which: "
                f"--data.label_type multilabel or multiclass.{advice}"
            )
        parts = [str(part).strip() for part in listed(joined.example) if part is not None]
        if any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", each.strip()) for part in parts for each in re.split("[;|,]", part)):
            raise UsageError(
                f"{_several(place, joined.example)} A regression takes one number for each. If they are tags, pass "
                f"--data.label_type multilabel.{advice}"
            )
        return "multilabel"
    if not are_measurements(counts, are_whole):
        return "multiclass"
    if any(map(FRACTION.fullmatch, counts)):
        return "regression"
    raise UsageError(
        f"The labels in {place} may be measurements or classes: {counts.total():,} of them have {len(counts):,} "
        f"values, such as {next(iter(counts))[:30]}. Say which: --data.label_type regression or multiclass.{advice}"
    )


def _several(place: str, example: str) -> str:
    return f"{place} gives some samples several labels, such as {example.replace(SEVERAL, ';')[:60]!r}."


def _number_notes(counts: Counter[str]) -> list[str]:
    if 2 * sum(map(bool, map(number_in, counts))) <= len(counts):
        return []
    integers = [int(label) for label in counts if INTEGER.fullmatch(label)]
    are_grades = len(counts) <= MAX_GRADES and not any(re.search(r"\d[.,]\d", label) for label in counts)
    if are_grades or (len(integers) == len(counts) and are_class_numbers(integers)):
        return []
    return [f"The {len(counts):,} labels count as classes. If they are amounts, pass --data.label_type regression."]


def _reading_notes(sets: list[SampleTable], label_type: LabelType, lost: int) -> list[str]:
    """Say how labels in their standard form were understood."""
    labels = {name for images in sets for name in images.class_names()}
    if not labels:
        return []
    if label_type == "regression":
        numbers = list(map(float, labels))
        note = f"The labels are numbers, from {min(numbers):g} to {max(numbers):g}."
        return [f"{note} {lost:,} that hold none count as missing." if lost else note]
    tags = Counter(tag for label in labels for tag in json.loads(label))
    if len(tags) > MAX_TAGS:
        raise UsageError(f"The labels hold {len(tags):,} different tags, and {MAX_TAGS:,} is the limit.")
    note = f"The labels are sets of {len(tags):,} tags, such as {min(tags, default='')[:30]!r}."
    if any(len(images.labelled_rows()) < len(images) for images in sets):
        note += " An empty cell means unlabelled; write [] for no tags."
    return [note, *spelling_notes(tags)]
