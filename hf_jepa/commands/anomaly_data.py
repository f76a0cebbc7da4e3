"""Finding the good images, and those to score, for `hf-jepa anomalies`."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ..common.console import say
from ..common.errors import UsageError, did_you_mean
from ..common.outputs import Outputs
from ..data.outlines import NO_OBJECTS, Outlines
from ..data.rng import Purpose, generator
from ..data.settings import DataSettings
from ..data.sources.masks import with_masks_beside
from ..data.sources.overlap import relabelled, shared_rows
from ..data.sources.source import Source, Split
from ..data.table import Item, SampleTable, label_name
from ..data.video.reading import ClipReader
from .frozen_model import splits_to_embed
from .shared import open_with_any_labels, sample_name, say_notes, whole

GOOD_LABELS = ("good", "ok", "normal", NO_OBJECTS)
MAX_GOOD_IMAGES = 2000
NAMED_CLASSES = 8


@dataclass(frozen=True)
class AnomalyData:
    good: list[Item]  # in a seeded order
    scored: list[Item]
    good_labels: set[str]  # the spellings of the good class among the labels of `scored`

    @classmethod
    def open(
        cls, data: Any, good: Any, good_label: str | None, settings: DataSettings, outputs: Outputs
    ) -> "AnomalyData":
        if isinstance(good, str | os.PathLike):  # So a table beside the data is not reported as unused.
            settings.eval = os.fspath(good)
        if data is None:
            known = whole(_training_split(say_notes(open_with_any_labels(good, settings, outputs))), "anomalies")
            return cls(_good_items(known, label_name(good_label)), [], set())
        source = say_notes(open_with_any_labels(data, settings, outputs), uses_masks=True)
        if good is None:
            _check_annotations(source)
            advice = "Give the good images as --good."
            known = whole(source.split("train", advice=advice), "anomalies")
            splits = {"test": source.split(settings.split or "test", "validation", advice=advice)}
        else:
            is_same = isinstance(good, str) and isinstance(data, str) and good == data
            known = whole(
                _training_split(source if is_same else say_notes(open_with_any_labels(good, settings, outputs))),
                "anomalies",
            )
            splits = splits_to_embed(source, settings)
        good_items = _good_items(known, label_name(good_label))
        return replace(cls._of_scored(source, splits, known, good_label), good=good_items)

    @classmethod
    def to_score(cls, data: Any, good_label: str | None, settings: DataSettings, outputs: Outputs) -> "AnomalyData":
        """For a saved detector, which needs no good images."""
        source = say_notes(open_with_any_labels(data, settings, outputs), uses_masks=True)
        return cls._of_scored(source, splits_to_embed(source, settings), SampleTable.of([]), good_label)

    @classmethod
    def _of_scored(
        cls, source: Source, splits: dict[str, Split], known: SampleTable, good_label: str | None
    ) -> "AnomalyData":
        scored = [
            item._replace(id=sample_name({"id": item.id, "split": len(splits) > 1 and name}))
            for name, split in splits.items()
            for item in with_masks_beside(_labelled_by(known, whole(split, "anomalies")), source).items()
        ]
        good_label, names = label_name(good_label), {item.label for item in scored if item.label}
        if len(names) > 1 and not _good_names(names, good_label):
            say("Note: no AUROC is given, because the good class of the scored images is unknown. See --good_label.")
        return cls([], scored, _good_names(names, good_label))

    def in_clips(self, reader: ClipReader) -> "AnomalyData":
        """Cut each long video into the clips that cover it, since a fault may be brief."""
        good, scored = (
            [clip for item in items for clip in reader.covering_clips(item)] for items in (self.good, self.scored)
        )
        if len(good) > MAX_GOOD_IMAGES:
            say(f"A random {MAX_GOOD_IMAGES:,} of the {len(good):,} good clips are used.")
        order = generator(0, Purpose.SUBSET).permutation(len(good))[:MAX_GOOD_IMAGES]
        return replace(self, good=[good[row] for row in order], scored=scored)

    def is_faulty(self, item: Item) -> bool | None:
        """None if the labels do not say."""
        return item.label not in self.good_labels if self.good_labels and item.label else None


def _labelled_by(known: SampleTable, images: SampleTable) -> SampleTable:
    """Give `images` the labels that a table of good and faulty ones has for them, unless they have classes."""
    if len(known.class_names()) < 2 or len(images.class_names()) > 1:
        return images
    labels = {row: label for row, other in shared_rows(images, known).items() if (label := known.label(other))}
    return relabelled(images, labels) if labels else images


def _check_annotations(source: Source) -> None:
    """Without them, faulty images would count as good."""
    if source.lost_annotations and not source.settings.ignores_labels:
        raise UsageError(f"{source.lost_annotations[0]} If all its images are good, pass --data.label_column off.")


def _training_split(source: Source) -> Split:
    _check_annotations(source)
    return source.split("train") if len(source.splits) > 1 else next(iter(source.splits.values()))


def _good_names(names: set[str], asked: str | None) -> set[str]:
    return {name for name in names if name.casefold() in ([asked.casefold()] if asked else GOOD_LABELS)}


def _good_items(images: SampleTable, asked: str | None) -> list[Item]:
    names, rows = images.class_names(), list(range(len(images)))
    if good := _good_names(names, asked):
        rows = [row for row in rows if images.label(row) in good]
        if len(rows) < len(images):
            which = "with no objects" if good == {NO_OBJECTS} else f"labelled {' or '.join(map(repr, sorted(good)))}"
            say(f"Images {which} count as good: {len(rows):,}.")
    elif (
        names
        and not asked
        and any(isinstance(mask, Outlines) and mask.label in names for mask in images.columns["mask"])
    ):
        raise UsageError(
            "Every annotated image has objects, and one with no annotation may not have been looked at. Put the good "
            "images in a folder of their own, or name their class with --good_label."
        )
    elif len(names) == 1 and images.labels and not images.labels.are_declared and not asked:
        raise UsageError(f"The good images are labelled {min(names)!r}. If that means good, pass it as --good_label.")
    elif len(names) > 1 or (names and images.labels and not images.labels.are_declared):
        lack = f"no class {asked!r}.{did_you_mean(asked, names)}" if asked else "several classes."
        raise UsageError(
            f"The good images have {lack} Name one of {', '.join(sorted(names)[:NAMED_CLASSES])} with --good_label. If "
            "all are good, pass --data.label_column off."
        )
    if len(rows) > MAX_GOOD_IMAGES:
        say(f"A random {MAX_GOOD_IMAGES:,} of the {len(rows):,} good images are used.")
    return [images.item(int(row)) for row in generator(0, Purpose.SUBSET).permutation(rows)[:MAX_GOOD_IMAGES]]
