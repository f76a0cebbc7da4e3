"""Opening the training and evaluation data that the `data.*` settings name."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..common.errors import HoldsVideos, UsageError, first_line
from .captions import check_captioned, has_captions
from .classes import labelled_rows
from .contents import checksums, replaced_sample
from .evaluation_labels import labelled_by
from .holdout import check_grouping, divided, held_out_rows
from .image_set import UNLABELLED, ImageSet, Joined, Subset
from .label_types import open_labelled
from .overlap import each_file_once, without_held_out
from .reading import ImageReader
from .samplers import Bookmarks, MixedSampler, Sampler, ShuffledSampler
from .settings import DataSettings
from .sources.columns import MissingColumn, NoColumns
from .sources.locations import open_location, open_together
from .sources.python_datasets import open_python_dataset
from .sources.source import Source, Split
from .sources.splits import HELD_OUT, TRAIN, VIDEOS, split_named
from .streams import InMemoryImages, Stream, StreamSampler
from .targets import Targets

SUPERVISED_HOLDOUT = 0.1

_Opened = TypeVar("_Opened", Source, Source | None)


@dataclass(frozen=True)
class RunData:
    sampler: Sampler
    size: int | None  # None with a stream
    train: ImageSet  # for a stream, only its first images
    eval: ImageSet | None
    eval_is_test: bool  # A test set must not be used for model selection.
    sources: list[Source]
    other_splits: dict[str, int | None]  # found and not trained on, with their sizes
    targets: Targets  # of the training samples' labels
    is_annotated: bool  # with spans or captions
    notes: list[str]  # sentences for the plan, mostly on what is not used and why
    is_from_python: bool

    @property
    def skipped(self) -> Counter[str]:
        return sum((source.skipped for source in self.sources), Counter())

    @property
    def _sets(self) -> dict[str, ImageSet | None]:
        return {"data.train": self.train, "data.eval": self.eval}

    @cached_property
    def fingerprints(self) -> dict[str, str | None]:
        return {key: images.fingerprint(self.is_annotated) if images else None for key, images in self._sets.items()}

    @cached_property
    def contents(self) -> dict[str, str]:
        """Checksums of some samples. An iterable from Python has none, because a random transform would not show."""
        return {
            key: checksums(images)
            for key, images in self._sets.items()
            if images and not (self.is_from_python and isinstance(images, InMemoryImages))
        }

    def replaced(self, contents: dict[str, str], reader: ImageReader, unreadable: Collection[str]) -> str | None:
        """Say which sample is not what it was when `contents` were taken. None if none is known to differ."""
        for key, images in self._sets.items():
            then, now = contents.get(key, ""), self.contents.get(key, "")
            if images and (name := replaced_sample(images, then, now, reader, unreadable)):
                return f"{key} does not hold the {reader.settings.noun} that the run began with: {name} has changed"
        return None


class _OpenedSplits(NamedTuple):
    train_sources: list[Source]
    eval_source: Source | None
    names: list[str]  # of the training sources, for the ids of their samples
    splits: list[Split]  # that are trained on
    heads: list[ImageSet]  # the same, but of a stream only its first images
    evaluation: ImageSet | None
    is_test: bool

    @property
    def sources(self) -> list[Source]:
        return [*self.train_sources, *filter(None, [self.eval_source])]

    @property
    def labelled(self) -> list[ImageSet]:
        return [*self.heads, *filter(None, [self.evaluation])]

    @property
    def has_all_labels(self) -> bool:
        return not any(isinstance(split, Stream) for split in self.splits)


def open_data(
    settings: DataSettings, dataset: Any = None, eval_dataset: Any = None, supervised: bool = False
) -> RunData:
    """Open a run's training and evaluation data, and build its sampler.

    `supervised` training takes only labelled samples. Like training with captions, it needs an evaluation set, so one
    is held out by default if the data has none.
    """
    check_grouping(settings)
    _check_apart(settings)
    opened = open_labelled(partial(_open_splits, settings, dataset, eval_dataset), settings, supervised)
    sources, eval_source, names, splits, heads, evaluation, is_test = opened
    streamed = any(isinstance(split, Stream) for split in splits)
    notes = [note for source in opened.sources for note in source.notes]
    notes += eval_source.skip_notes if eval_source else []

    if not streamed and not settings.reads_captions:
        heads = each_file_once(heads, sources, settings)
        if eval_source and evaluation and not supervised:
            heads, evaluation = labelled_by(eval_source, evaluation, heads, settings, notes)
            is_test &= evaluation is not None
    is_scored = evaluation and (evaluation.labels or has_captions(evaluation))
    heads = without_held_out(heads, splits, sources, evaluation if is_scored else None, notes)
    if supervised:
        heads = [_labelled(*each) if len(each[0]) else each[0] for each in zip(heads, splits, sources, strict=True)]
    for head, source in zip(heads, sources, strict=True) if settings.reads_captions else ():
        check_captioned(head, source)
    train = whole = Joined.of(list(zip(names, heads, strict=True)))

    needs_scores = supervised or settings.reads_captions
    if needs_scores and evaluation is not None and not (len(labelled_rows(evaluation)) or has_captions(evaluation)):
        if settings.eval or settings.eval_split or eval_dataset is not None:
            lacking = "no labels" if supervised else "neither captions nor labels"
            raise UsageError(
                f"The evaluation {settings.noun} have {lacking}. Use a folder for each class.{_why(eval_source)}"
            )
        evaluation, is_test = None, False  # as a competition's test split
    if (settings.relevance or settings.sentences) and not (evaluation and has_captions(evaluation)):
        raise UsageError("data.relevance and data.sentences need held-out samples with captions. Give --data.eval.")
    share = SUPERVISED_HOLDOUT if supervised else min(SUPERVISED_HOLDOUT, settings.knn_query_size / len(whole))
    settings.fill(holdout=share if needs_scores and evaluation is None and not streamed else 0.0)
    is_held_out = np.zeros(len(whole), dtype=bool)
    if settings.holdout:
        if streamed or eval_dataset is not None:
            raise UsageError("data.holdout cannot go with a stream or an evaluation set. Give data.eval alone.")
        is_held_out = held_out_rows(whole, settings)
        train, evaluation = divided(whole, is_held_out)

    if supervised and train.labels and len(np.setdiff1d(train.labels.ids, UNLABELLED)) < 2:
        advice = "Shuffle the stream's shards." if streamed else "There is nothing to tell apart."
        raise UsageError(f"The {'first' if streamed else 'training'} {settings.noun} have only one class. {advice}")

    sampler = (
        _mixed_sampler(splits, whole, heads, is_held_out, settings)
        if streamed or settings.weights
        else ShuffledSampler(train)
    )
    declared = [name for split in splits if isinstance(split, Stream) for name in split.class_names]
    if settings.has_classes:
        labels: list[str | None] = [*declared, *(whole.labels.names if whole.labels else ())]
    else:
        labels = [*map(whole.label, range(len(whole))), *[json.dumps(declared)] * (settings.label_type == "multilabel")]
    targets = Targets.of(settings.label_type, labels)
    size = None if streamed else len(train)
    others, is_annotated = _other_splits(sources, splits), settings.spans or settings.reads_captions
    notes, is_from_python = list(dict.fromkeys(notes)), dataset is not None or eval_dataset is not None
    return RunData(
        sampler, size, train, evaluation, is_test, sources, others, targets, is_annotated, notes, is_from_python
    )


def _open_splits(settings: DataSettings, dataset: Any, eval_dataset: Any) -> _OpenedSplits:
    sources, eval_source = _open_sources(settings, dataset, eval_dataset)
    # Without the path, so that ids stay the same when the data moves.
    names = [f"{number}:{Path(source.location).name}" for number, source in enumerate(sources, start=1)]
    splits = [find_split(source, settings.split or TRAIN) for source in sources]
    heads = [
        _readable(split, source, settings.knn_bank_size + settings.knn_query_size)
        for split, source in zip(splits, sources, strict=True)
    ]
    evaluation, is_test = None, False
    if not settings.holdout:
        evaluation, is_test = _evaluation_images(sources, names, splits, settings, eval_source)
    return _OpenedSplits(sources, eval_source, names, splits, heads, evaluation, is_test)


def _open_sources(settings: DataSettings, dataset: Any, eval_dataset: Any) -> tuple[list[Source], Source | None]:
    """Open the training sources and the evaluation source. `data.label_column` needs to be in only one of them."""
    missing: list[MissingColumn] = []

    def opened(open_with: Callable[[DataSettings], _Opened]) -> _Opened:
        try:
            return open_with(settings)
        except MissingColumn as error:
            if error.setting != "label_column":
                raise
            missing.append(error)
            return open_with(settings.model_copy(update={"label_column": None}))

    if dataset is not None:
        sources = [opened(partial(open_python_dataset, dataset))]
    elif not settings.weights and (together := opened(partial(open_together, settings.train))):
        sources = [together]
    else:
        sources = [opened(partial(open_location, location)) for location in settings.train]
    eval_source = None
    if eval_dataset is not None:
        eval_source = opened(partial(open_python_dataset, eval_dataset))
    elif settings.eval:
        eval_source = opened(partial(open_location, settings.eval))
    if len(missing) == len(sources) + (eval_source is not None):
        raise missing[-1]
    sources[0].notes += [
        f"{error} That source keeps its own labels, if any." for error in missing if not isinstance(error, NoColumns)
    ]
    return sources, eval_source


def _why(source: Source | None) -> str:
    """The notes of `source`, to follow a message that it has no labels."""
    return "".join(f" {note}" for note in dict.fromkeys(source.notes if source else ()))


def _labelled(images: ImageSet, split: Split, source: Source) -> ImageSet:
    if not len(rows := labelled_rows(images)):
        if source.skipped[VIDEOS]:
            raise HoldsVideos(f"{source.location} has no labelled images. For its videos, pass --data.media video.")
        raise UsageError(
            f"{source.location} has no labels. Use a folder for each class, or pass --data.label_column.{_why(source)}"
        )
    if len(rows) == len(images) or isinstance(split, Stream):
        return images
    source.skipped["samples with no label"] += len(images) - len(rows)
    return Subset(images, rows)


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


def find_split(source: Source, *names: str, advice: str = "Name one with --data.split.") -> Split:
    """Return the first split in `names` that `source` has, or raise `UsageError`."""
    if (split := _find(source, *names)) is None:
        raise UsageError(f"{source.location} has no {names[0]} split. It has {', '.join(source.splits)}. {advice}")
    return split


def _find(source: Source, *names: str) -> Split | None:
    by_meaning = {split_named(name) or name: split for name, split in source.splits.items()} | source.splits
    by_meaning |= {TRAIN: source.splits[source.default_split]} if source.default_split != TRAIN else {}
    return next((by_meaning[key] for name in names for key in (name, split_named(name)) if key in by_meaning), None)


def _readable(split: Split, source: Source, head_size: int) -> ImageSet:
    try:
        images = split.head(head_size) if isinstance(split, Stream) else split
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"Cannot stream {source.location}: {first_line(error)}") from error
    if len(images) == 0:
        raise UsageError(f"{source.location} holds nothing that can be read.")
    return images


def _evaluation_images(
    sources: list[Source], names: list[str], trained: list[Split], settings: DataSettings, eval_source: Source | None
) -> tuple[ImageSet | None, bool]:
    """Return the evaluation images, and whether any come from a split or a location that is named test."""
    wanted: tuple[str, ...] = (settings.eval_split,) if settings.eval_split else HELD_OUT
    if eval_source:
        sources, names, wanted = [eval_source], [""], wanted if settings.eval_split else (*HELD_OUT, TRAIN)
    parts, is_test = [], False
    for name, source in zip(names, sources, strict=True):
        found = (_find(source, split_name) for split_name in wanted)
        unseen = [split for split in found if split is not None and not any(split is other for other in trained)]
        if unseen:
            parts.append((name, _readable(unseen[0], source, settings.knn_query_size)))
            is_test |= unseen[0] is _find(source, "test") or split_named(Path(source.location).stem) == "test"
    if not parts and (settings.eval_split or settings.eval):
        raise UsageError(
            f"{sources[0].location} has no {wanted[0]} split to score on. It has {', '.join(sources[0].splits)}."
        )
    return Joined.of(parts) if parts else None, is_test


def _mixed_sampler(
    splits: list[Split], whole: ImageSet, heads: list[ImageSet], is_held_out: np.ndarray, settings: DataSettings
) -> Sampler:
    if len(splits) > 1 and not settings.weights:
        raise UsageError("A stream has no size to mix it by. Give --data.weights, one for each source.")
    bookmarks: Bookmarks = {}
    samplers: list[Sampler] = []
    for number, rows in enumerate(
        np.split(np.arange(len(whole)), np.cumsum([len(head) for head in heads[:-1]], dtype=int))
    ):
        own, split = Subset(whole, rows[~is_held_out[rows]]), splits[number]
        if len(own) == 0:
            advice = "Try another data.holdout_seed." if settings.holdout else "Leave it and its weight out."
            raise UsageError(f"Holding out leaves nothing of {settings.train[number]}. {advice}")
        samplers.append(
            StreamSampler(split, own, settings, bookmarks, str(number))
            if isinstance(split, Stream)
            else ShuffledSampler(own)
        )
    return samplers[0] if len(samplers) == 1 else MixedSampler(samplers, settings.weights, bookmarks)


def _other_splits(sources: list[Source], trained: list[Split]) -> dict[str, int | None]:
    others: dict[str, int | None] = {}
    for source, used in zip(sources, trained, strict=True):
        for name, split in source.splits.items():
            if split is not used:
                others[name] = None if isinstance(split, Stream) else (others.get(name) or 0) + len(split)
    return others
