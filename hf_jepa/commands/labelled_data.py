"""Opening the labelled data on which a command fits and scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs
from ..data.formats import UnreadableFiles
from ..data.groups import check_group_column, held_out_rows
from ..data.label_types import open_labelled
from ..data.settings import DataSettings
from ..data.sources.files import File
from ..data.sources.label_formats import label_counts
from ..data.sources.overlap import named_like, overlapping_rows
from ..data.sources.source import OTHER_HELD_OUT_WORDS, KnownSamples, Listings, Source, Split
from ..data.table import SampleTable
from ..evaluation.features.gallery import FeatureFile
from ..evaluation.features.labelled_features import MAX_CROSS_VALIDATED
from ..evaluation.features.stored_samples import source_of_features
from .frozen_model import FrozenModel
from .shared import named_samples, open_with_any_labels, say_notes

STREAMED_LABELS_CHECKED = 256
SAME_FEATURES = 0.02  # the relative difference that another machine or precision may make
GIVE_TEST = "Give --test, or --data.holdout 0.2."


@dataclass(frozen=True)
class _Sources:
    sources: list[Source]
    has_train: bool  # whether the first is fitted to

    @property
    def has_all_labels(self) -> bool:
        """A test set alone may have one sample of each class."""
        first = self.sources[0]
        return self.has_train and len(first.tables) == len(first.splits) and bool(label_counts(first.tables))

    def select(self) -> None:
        """Nothing is kept, so `labelled` is always up to date."""

    @property
    def labelled(self) -> list[SampleTable]:
        return [first_images(split) for source in self.sources for split in source.splits.values()]


def open_labelled_sources(
    places: list[Any],
    settings: DataSettings,
    outputs: Outputs,
    needs_labels: bool = True,
    has_train: bool = True,
    uses_masks: bool = False,
    known: Source | None = None,
) -> list[Source]:
    """Open places or Python data sets, whose labels are all read alike, and say what is not used.

    A table may name the samples of `known`, unless `data.root` says where they are. That may be a file of features.
    """
    listings, takes_features = Listings(), has_train and not uses_masks
    samples = KnownSamples(named_samples(known), are_meant=False) if known and not settings.root else None
    if takes_features and (features := FeatureFile.written_by_embed(settings.root)):
        samples, settings.root = KnownSamples(named_samples(source_of_features(features, settings)), True), None

    def open_all() -> _Sources:
        sources = [open_with_any_labels(data, settings, outputs, listings, samples, takes_features) for data in places]
        return _Sources(sources, has_train)

    sources = open_labelled(open_all, settings, needs_labels).sources
    if settings.group_column:
        check_group_column(map(first_images, sources[0].splits.values()), settings)
    return [say_notes(source, uses_masks) for source in sources]


def check_namesakes(labelled: Split, data: Source, frozen: FrozenModel) -> None:
    """Refuse a table that fits both files that were found by their names, and other samples of `data`.

    Features and the members of an archive have no paths to tell by, so one of each is encoded.
    """
    if frozen.settings.root or not isinstance(labelled, SampleTable):
        return
    item, known = labelled.item(0), named_samples(data)
    if not isinstance(item.fetch, File) or item.fetch.path == item.id or item.name not in (names := known.names()):
        return
    if (namesake := known.take([names.index(item.name)])).files()[0]:
        return
    pair = (labelled.take([0]), namesake)
    vectors = [batch.features[0][0] for each in pair for batch in frozen.extractor(each, UnreadableFiles(1))]
    if len(vectors) == 2 and np.linalg.norm(vectors[0] - vectors[1]) > SAME_FEATURES * np.linalg.norm(vectors[0]):
        raise UsageError(
            f"The labelled {item.name} could be {item.fetch.file}, or another in {data.location}. Say whose it is with "
            "--data.root."
        )


def train_and_test(sources: list[Source], settings: DataSettings) -> list[Split]:
    """Find the training and the test split in one source or two. Of one without a test split, return only the first."""
    fitted = sources[0].split(settings.split or "train")
    wanted = [settings.eval_split] if settings.eval_split else ["test", "validation", *OTHER_HELD_OUT_WORDS]
    scored: Split
    if settings.holdout:
        if sources[1:] or not isinstance(fitted, SampleTable):
            raise UsageError("data.holdout cannot go with a stream or with --test.")
        held_out = held_out_rows(fitted, settings, lambda note: say(f"Note: {note}"))
        fitted, scored = fitted.without(held_out), fitted.take(held_out)
    elif sources[1:]:
        scored = sources[1].split(*wanted, *([] if settings.eval_split else ["train"]))
    else:
        try:
            scored = sources[0].split(*wanted, advice=GIVE_TEST)
        except UsageError:
            if settings.eval_split:
                raise
            return [fitted]
    if isinstance(fitted, SampleTable) and isinstance(scored, SampleTable):
        scored, shared = named_like(scored, fitted), overlapping_rows(fitted, scored)
        if 0 < 2 * len(shared) <= len(fitted):  # With more, the user means to score on them, and gets a warning.
            say(f"Left out {len(shared):,} training files that are also test files.")
            fitted = fitted.without(shared)
    return [fitted, scored]


def check_labels(splits: list[Split], settings: DataSettings) -> None:
    """Refuse a training split, and any test split after it, whose labels cannot be fitted and scored."""
    names = [first_images(split).class_names() for split in splits]
    for own, role in zip(names, ("training", "test"), strict=False):
        if not own:
            raise UsageError(
                f"The {role} images have no labels. Put them in class folders, pass --data.label_column, or give a "
                "table of paths and labels as --train, with a first row such as `file,label`."
            )
    if not isinstance(splits[0], SampleTable):
        return
    if len(names[0]) < 2:
        alike = "are all of one class" if settings.has_classes else "all have the same label"
        raise UsageError(f"The training images {alike}, so there is nothing to tell apart.")
    if settings.has_classes and not names[0] & names[-1]:
        raise UsageError(f"The test images share no class with the training images: {min(names[-1])!r} is not one.")


def check_cross_validation(split: Split, source: Source) -> None:
    if not isinstance(split, SampleTable) or len(split.labelled_rows()) > MAX_CROSS_VALIDATED:
        raise UsageError(f"{source.location} has no test split. It has {', '.join(source.splits)}. {GIVE_TEST}")


def first_images(split: Split) -> SampleTable:
    return split if isinstance(split, SampleTable) else split.head(STREAMED_LABELS_CHECKED)
