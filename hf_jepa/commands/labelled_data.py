"""Opening the labelled data on which a command fits and scores."""

from dataclasses import dataclass
from typing import Any

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs
from ..data.groups import check_group_column, held_out_rows
from ..data.label_types import open_labelled
from ..data.settings import DataSettings
from ..data.sources.label_formats import label_counts
from ..data.sources.overlap import named_like, overlapping_rows
from ..data.sources.source import OTHER_HELD_OUT_WORDS, Listings, Source, Split
from ..data.table import SampleTable
from ..evaluation.features.gallery import FeatureFile
from ..evaluation.features.labelled_features import MAX_CROSS_VALIDATED
from ..evaluation.features.stored_samples import source_of_features
from .shared import open_with_any_labels, say_notes

STREAMED_LABELS_CHECKED = 256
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
    if takes_features and (features := FeatureFile.written_by_embed(settings.root)):
        known, settings.root = source_of_features(features, settings), None
    elif settings.root:
        known = None

    def open_all() -> _Sources:
        sources = [open_with_any_labels(data, settings, outputs, listings, known, takes_features) for data in places]
        return _Sources(sources, has_train)

    sources = open_labelled(open_all, settings, needs_labels).sources
    if settings.group_column:
        check_group_column(map(first_images, sources[0].splits.values()), settings)
    return [say_notes(source, uses_masks) for source in sources]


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
