"""Opening the training and evaluation data that the `data.*` settings name."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..common.errors import HoldsVideos, UsageError, first_line
from .contents import checksums, replaced_sample
from .groups import check_group_column, held_out_rows
from .label_types import open_labelled
from .reading import ImageReader
from .samplers import Bookmarks, MixedSampler, Sampler, ShuffledSampler
from .settings import DataSettings
from .sources.lists import LIST_SUFFIXES
from .sources.locations import list_source, training_places
from .sources.overlap import named_like, overlapping_rows, relabelled, rows_in_list, shared_rows, without_repeats
from .sources.source import HELD_OUT, OTHER_HELD_OUT_WORDS, REPEATED, VIDEOS, Listings, Source, Split, split_named
from .streams import Stream, StreamSampler
from .table import TRAIN, SampleTable
from .targets import Targets

SUPERVISED_HOLDOUT = 0.1


@dataclass(frozen=True)
class RunData:
    settings: DataSettings
    make_sampler: Callable[[DataSettings], Sampler]
    size: int | None  # None with a stream
    train: SampleTable  # for a stream, only its first images
    eval: SampleTable | None
    eval_is_test: bool  # A test set must not be used for model selection.
    sources: list[Source]
    other_splits: dict[str, int | None]  # found and not trained on, with their sizes
    targets: Targets  # of the training samples' labels
    notes: list[str]  # sentences for the plan, mostly on what is not used and why
    is_comparable: bool  # An iterable from Python is not, because a random transform in it would not show.

    @cached_property
    def sampler(self) -> Sampler:
        """That of a stream depends on `settings` which a run chooses once it knows its batches."""
        return self.make_sampler(self.settings)

    @property
    def skipped(self) -> Counter[str]:
        return sum((source.skipped for source in self.sources), Counter())

    @property
    def tables(self) -> dict[str, SampleTable | None]:
        return {"data.train": self.train, "data.eval": self.eval}

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        return {key: table.fingerprint() if table else None for key, table in self.tables.items()}

    @cached_property
    def contents(self) -> dict[str, str]:
        """Checksums of some samples."""
        return {key: checksums(table) for key, table in self.tables.items() if table and self.is_comparable}

    def as_begun(self, fingerprints: dict[str, str | None]) -> "RunData":
        """Leave out labels and evaluation data that were not there at the `fingerprints`, so that scores compare."""
        tables = self.tables
        for key, table in tables.items():
            if table and self.fingerprints[key] != fingerprints[key]:
                bare = replace(table, labels=None)
                tables[key] = bare if bare.fingerprint() == fingerprints[key] else table
        if fingerprints["data.eval"] is None:
            tables["data.eval"] = None
        if tables == self.tables:
            return self
        return replace(self, train=tables["data.train"] or self.train, eval=tables["data.eval"])

    def replaced(self, contents: dict[str, str], reader: ImageReader, unreadable: Collection[str]) -> str | None:
        """Say which sample is not what it was when `contents` were taken. None if none is known to differ."""
        for key, table in self.tables.items():
            then, now = contents.get(key, ""), self.contents.get(key, "")
            if table and (name := replaced_sample(table, then, now, reader, unreadable)):
                return f"{key} does not hold the {reader.settings.noun} that the run began with: {name} has changed"
        return None


def open_data(
    settings: DataSettings,
    dataset: Any = None,
    eval_dataset: Any = None,
    supervised: bool = False,
    listings: Listings | None = None,
) -> RunData:
    """Open a run's training and evaluation data, and build its sampler.

    `supervised` training takes only labelled samples. Like training with captions, it needs an evaluation set, so one
    is held out by default if the data has none. A caller that may open the data again keeps its `listings`.
    """
    _check_apart(settings)
    places = [dataset] if dataset is not None else training_places(settings)
    eval_place = settings.eval if eval_dataset is None else eval_dataset
    opened, listings = _Opened(settings), {} if listings is None else listings
    open_labelled(lambda: opened.open(places, eval_place, listings), settings, supervised)
    settings.fill(spans=settings.reads_captions or any(table.has("span") for table in opened.labelled))
    check_group_column(opened.labelled, settings)
    opened.remove_overlaps(supervised)
    opened.check_annotations(supervised)

    sources, evaluation, streamed = opened.train_sources, opened.evaluation, not opened.has_all_labels
    train = whole = SampleTable.joined(opened.heads, opened.names)
    needs_holdout = (supervised or settings.reads_captions) and evaluation is None and not streamed
    share = SUPERVISED_HOLDOUT if supervised else min(SUPERVISED_HOLDOUT, settings.knn_query_size / len(whole))
    settings.fill(holdout=share if needs_holdout else 0.0)
    held_out = np.empty(0, dtype=np.int64)
    if settings.holdout:
        if streamed or eval_dataset is not None:
            raise UsageError("data.holdout cannot go with a stream or an evaluation set. Give data.eval alone.")
        held_out = held_out_rows(whole, settings, opened.notes.append)
        train, evaluation = whole.without(held_out), whole.take(held_out)
    if supervised and train.labels and len(train.class_names()) < 2:
        advice = "Shuffle the stream's shards." if streamed else "There is nothing to tell apart."
        raise UsageError(f"The {'first' if streamed else 'training'} {settings.noun} have only one class. {advice}")

    def sampler(final: DataSettings) -> Sampler:
        return opened.mixed_sampler(whole, held_out, final) if streamed or settings.weights else ShuffledSampler(train)

    sampler(settings)  # so that a mixture that cannot work is refused now
    declared = [name for split in opened.splits if isinstance(split, Stream) for name in split.class_names]
    labels = [*declared, *(whole.labels.names if whole.labels else ())] if settings.has_classes else whole.all_labels()
    if settings.label_type == "multilabel":
        labels.append(json.dumps(declared))
    return RunData(
        settings,
        sampler,
        None if streamed else len(train),
        train,
        evaluation,
        opened.is_test,
        sources,
        opened.other_splits(),
        Targets.of(settings.label_type, labels),
        list(dict.fromkeys([*(note for source in opened.sources for note in source.all_notes), *opened.notes])),
        is_comparable=not any(source.is_iterable for source in opened.sources),
    )


class _Opened:
    """A run's sources, and the tables that it takes from them."""

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings

    def open(self, places: list[Any], eval_place: Any, listings: Listings) -> "_Opened":
        self.train_sources = [list_source(place, self.settings, listings) for place in places]
        self.eval_source = None if eval_place is None else list_source(eval_place, self.settings, listings)
        self.sources = [*self.train_sources, *filter(None, [self.eval_source])]
        if all(source.label_error for source in self.sources):  # `data.label_column` need be in only one.
            raise self.sources[-1].label_error or UsageError
        # Without the path, so that ids stay the same when the data moves.
        self.names = [f"{number}:{Path(each.location).name}" for number, each in enumerate(self.train_sources, start=1)]
        self.select()
        return self

    def select(self) -> None:
        """Take the training splits, their `heads`, which of a stream are its first rows, and the evaluation rows."""
        settings, size = self.settings, self.settings.knn_bank_size + self.settings.knn_query_size
        self.notes = self.eval_source.skip_notes if self.eval_source else []
        self.splits = [source.split(settings.split or TRAIN) for source in self.train_sources]
        self.heads = [_head(*each, size) for each in zip(self.splits, self.train_sources, strict=True)]
        self.evaluation, self.is_test = (None, False) if settings.holdout else self._evaluation_rows()

    @property
    def labelled(self) -> list[SampleTable]:
        return [*self.heads, *filter(None, [self.evaluation])]

    @property
    def has_all_labels(self) -> bool:
        return not any(isinstance(split, Stream) for split in self.splits)

    def _evaluation_rows(self) -> tuple[SampleTable | None, bool]:
        """The evaluation rows, and whether any come from a split or a location that is named test."""
        settings, named = self.settings, dict(zip(self.names, self.train_sources, strict=True))
        wanted: tuple[str, ...] = (settings.eval_split,) if settings.eval_split else (*HELD_OUT, *OTHER_HELD_OUT_WORDS)
        if self.eval_source:
            named, wanted = {"": self.eval_source}, wanted if settings.eval_split else (*wanted, TRAIN)
        parts, is_test = {}, False
        for name, source in named.items():
            unseen = [split for split in map(source.find, wanted) if split is not None and split not in self.splits]
            if unseen:
                parts[name] = named_like(_head(unseen[0], source, settings.knn_query_size), self.heads[0])
                is_test |= unseen[0] is source.find("test") or split_named(Path(source.location).stem) == "test"
            if (
                self.eval_source
                and unseen
                and source.find("test") in [split for split in unseen if split is not unseen[0]]
            ):
                self.notes.append(f"The test split of {source.location} is not scored. See --data.eval_split.")
        if not parts and (settings.eval_split or settings.eval):
            first = next(iter(named.values()))
            raise UsageError(
                f"{first.location} has no {wanted[0]} split to score on. It has {', '.join(first.splits)}."
            )
        return SampleTable.joined(list(parts.values()), list(parts)) if parts else None, is_test

    def remove_overlaps(self, supervised: bool) -> None:
        """Keep each file in one training source, and in none if it is held out."""
        if self.has_all_labels and not self.settings.reads_captions:
            kept = without_repeats(self.heads)
            for source, before, after in zip(self.train_sources, self.heads, kept, strict=True):
                if self.settings.weights and not len(after):
                    raise UsageError(
                        f"Every file of {source.location} is in another source too. Leave it and its weight out."
                    )
                source.skipped[REPEATED] += len(before) - len(after)
            self.heads = kept
            if self.eval_source and self.evaluation and not supervised:
                self._take_labels_from(self.eval_source, self.evaluation)

        held_out = [
            split
            for source, trained in zip(self.train_sources, self.splits, strict=True)
            for name, split in source.splits.items()
            if split_named(name) in HELD_OUT and isinstance(split, SampleTable) and split is not trained
        ]
        if self.evaluation and (self.evaluation.labels or self.evaluation.has_captions):
            held_out.append(self.evaluation)
        shared = [
            []
            if isinstance(split, Stream)
            else list({row for table in held_out for row in overlapping_rows(head, table)})
            for head, split in zip(self.heads, self.splits, strict=True)
        ]
        if 2 * (count := sum(map(len, shared))) > sum(map(len, self.heads)):  # Then the user means to score on them.
            self.notes.append(f"{count:,} files are both trained on and held out. They stay, being most of the data.")
            return
        for source, rows in zip(self.train_sources, shared, strict=True):
            source.skipped["files that are also held out"] += len(rows)
        self.heads = list(map(SampleTable.without, self.heads, shared))

    def _take_labels_from(self, source: Source, evaluation: SampleTable) -> None:
        """Label training images that have no classes of their own from `source`, if it is a list of some of them."""
        settings, listed, train = self.settings, source.find(TRAIN), SampleTable.joined(self.heads)
        is_list = source.location.lower().endswith(LIST_SUFFIXES) and source.location not in settings.train
        if not isinstance(listed, SampleTable) or (train.labels and not is_list) or not evaluation.class_names():
            return
        own = train.without(list(shared_rows(train, evaluation))).class_names()
        if not own.isdisjoint(evaluation.class_names()) if settings.has_classes else len(own) > 1:
            return  # They can score `evaluation` as they are. Numbers and sets of tags need not recur.
        rows, is_inside = rows_in_list(train, listed)
        labels = {own: label for own, row in rows.items() if (label := listed.label(row))}
        is_all = len(source.splits) == 1
        if not labels or (is_all and not is_inside):
            return
        self.notes.append(
            f"{source.location} labels {len(labels):,} of the training {settings.noun} for the scores. Pretraining "
            f"sees those {settings.noun}, but not their labels."
        )
        if unmatched := len(listed.labelled_rows()) - len(labels):
            self.notes[-1] += f" Its other {unmatched:,} rows are not used."
        groups = [
            listed.columns["group"][rows[row]] if row in rows else own for row, own in enumerate(train.columns["group"])
        ]
        train = relabelled(train, labels).with_columns(group=groups)
        parts = map(train.take, self._rows())
        self.heads = [
            replace(head, labels=part.labels).with_columns(group=part.columns["group"])
            for head, part in zip(self.heads, parts, strict=True)
        ]
        if is_all:
            self.evaluation, self.is_test = None, False

    def check_annotations(self, supervised: bool) -> None:
        """Keep only the samples that training can use, and refuse evaluation data that cannot be scored."""
        settings, evaluation = self.settings, self.evaluation
        for number, (head, source) in enumerate(zip(self.heads, self.train_sources, strict=True)):
            if supervised and len(head):
                self.heads[number] = _only_labelled(head, self.splits[number], source)
            if settings.reads_captions:
                _check_captioned(head, source)
        if (settings.relevance or settings.sentences) and not (evaluation and evaluation.has_captions):
            raise UsageError("data.relevance and data.sentences need held-out samples with captions. Give --data.eval.")
        if evaluation is None or evaluation.class_names() or evaluation.has_captions:
            return
        if supervised or settings.reads_captions:
            if self.eval_source or settings.eval_split:
                lacking = "no labels" if supervised else "neither captions nor labels"
                raise UsageError(
                    f"The evaluation {settings.noun} have {lacking}. Use a folder for each class."
                    + _why(self.eval_source)
                )
            self.evaluation, self.is_test = None, False  # as a competition's test split
        if not (settings.ignores_labels or evaluation.has("mask")):
            self.notes.append(f"The {len(evaluation):,} evaluation {settings.noun} have no labels, so are not scored.")

    def mixed_sampler(self, whole: SampleTable, held_out: np.ndarray, settings: DataSettings) -> Sampler:
        if len(self.splits) > 1 and not settings.weights:
            raise UsageError("A stream has no size to mix it by. Give --data.weights, one for each source.")
        bookmarks: Bookmarks = {}
        samplers: list[Sampler] = []
        for number, (split, rows) in enumerate(zip(self.splits, self._rows(), strict=True)):
            if not len(own := whole.take(np.setdiff1d(rows, held_out))):
                advice = "Try another data.holdout_seed." if settings.holdout else "Leave it and its weight out."
                raise UsageError(f"Holding out leaves nothing of {settings.train[number]}. {advice}")
            if isinstance(split, Stream):
                samplers.append(StreamSampler(split, own, settings, bookmarks, str(number)))
            else:
                samplers.append(ShuffledSampler(own))
        return samplers[0] if len(samplers) == 1 else MixedSampler(samplers, settings.weights, bookmarks)

    def other_splits(self) -> dict[str, int | None]:
        others: dict[str, int | None] = {}
        for source, used in zip(self.train_sources, self.splits, strict=True):
            for name, split in source.splits.items():
                if split is not used:
                    others[name] = None if isinstance(split, Stream) else (others.get(name) or 0) + len(split)
        return others

    def _rows(self) -> list[np.ndarray]:
        """The rows of each training source, once they are joined."""
        sizes = [len(head) for head in self.heads]
        return np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1], dtype=int))


def _head(split: Split, source: Source, size: int) -> SampleTable:
    try:
        table = split.head(size) if isinstance(split, Stream) else split
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot stream {source.location}: {first_line(error)}") from error
    if len(table) == 0:
        raise UsageError(f"{source.location} holds nothing that can be read.")
    return table


def _why(source: Source | None) -> str:
    """The notes of `source`, to follow a message that it has no labels."""
    return "".join(f" {note}" for note in dict.fromkeys(source.notes if source else ()))


def _only_labelled(head: SampleTable, split: Split, source: Source) -> SampleTable:
    if not len(rows := head.labelled_rows()):
        if source.skipped[VIDEOS]:
            raise HoldsVideos(f"{source.location} has no labelled images, but has videos.")
        raise UsageError(
            f"{source.location} has no labels. Use a folder for each class, or pass --data.label_column.{_why(source)}"
        )
    if len(rows) == len(head) or isinstance(split, Stream):
        return head
    source.skipped["samples with no label"] += len(head) - len(rows)
    return head.take(rows)


def _check_captioned(head: SampleTable, source: Source) -> None:
    if head.has_captions:
        return
    if source.skipped[VIDEOS]:
        raise HoldsVideos(f"{source.location} has no images with captions, but has videos.")
    raise UsageError(
        f"{source.location} has no captions. Give a table with a `text` column, name another with "
        "--data.caption_column, or put a .txt file beside each sample."
    )


def _check_apart(settings: DataSettings) -> None:
    evaluation = Path(settings.eval or "").expanduser().resolve()
    for location in settings.train if settings.eval and evaluation.is_dir() else ():
        root = Path(location).expanduser().resolve()
        if root in evaluation.parents and not any(
            split_named(part) in HELD_OUT for part in evaluation.relative_to(root).parts
        ):
            raise UsageError(
                f"data.eval lies inside {location}, and would be trained on. Move it out, or name it test."
            )
