"""Opening the labelled data on which a command fits and scores."""

from dataclasses import dataclass
from typing import Any

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs
from ..data.classes import class_names, label_counts, labelled_rows
from ..data.holdout import check_grouping, divided, held_out_rows
from ..data.image_set import ImageSet
from ..data.label_types import open_labelled
from ..data.opening import find_split
from ..data.overlap import shared_rows, without_rows
from ..data.settings import DataSettings
from ..data.sources.source import Source, Split
from ..evaluation.features.labelled_features import MAX_CROSS_VALIDATED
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
        return self.has_train and len(first.image_sets) == len(first.splits) and bool(label_counts(first.image_sets))

    @property
    def labelled(self) -> list[ImageSet]:
        return [first_images(split) for source in self.sources for split in source.splits.values()]


def open_labelled_sources(
    places: list[Any],
    settings: DataSettings,
    outputs: Outputs,
    needs_labels: bool = True,
    has_train: bool = True,
    uses_masks: bool = False,
) -> list[Source]:
    """Open places or Python data sets, whose labels are all read alike, and say what is not used."""

    def open_all() -> _Sources:
        return _Sources([open_with_any_labels(data, settings, outputs) for data in places], has_train)

    sources = open_labelled(open_all, settings, needs_labels).sources
    return [say_notes(source, uses_masks) for source in sources]


def train_and_test(sources: list[Source], settings: DataSettings) -> list[Split]:
    """Find the training and the test split in one source or two. Of one without a test split, return only the first."""
    check_grouping(settings)
    fitted = find_split(sources[0], settings.split or "train")
    wanted = [settings.eval_split] if settings.eval_split else ["test", "validation"]
    scored: Split
    if settings.holdout:
        if sources[1:] or not isinstance(fitted, ImageSet):
            raise UsageError("data.holdout cannot go with a stream or with --test.")
        fitted, scored = divided(fitted, held_out_rows(fitted, settings))
    elif sources[1:]:
        scored = find_split(sources[1], *wanted, *([] if settings.eval_split else ["train"]))
    else:
        try:
            scored = find_split(sources[0], *wanted, advice=GIVE_TEST)
        except UsageError:
            if settings.eval_split:
                raise
            return [fitted]
    if isinstance(fitted, ImageSet) and isinstance(scored, ImageSet):
        shared = list(shared_rows(fitted, scored))
        if 0 < 2 * len(shared) <= len(fitted):  # With more, the user means to score on them, and gets a warning.
            say(f"Left out {len(shared):,} training files that are also test files.")
            fitted = without_rows(fitted, shared)
    return [fitted, scored]


def check_labels(splits: list[Split], settings: DataSettings) -> None:
    """Refuse a training split, and any test split after it, whose labels cannot be fitted and scored."""
    names = [class_names(first_images(split)) for split in splits]
    for own, role in zip(names, ("training", "test"), strict=False):
        if not own:
            raise UsageError(
                f"The {role} images have no labels. Put them in class folders, pass --data.label_column, or give a "
                "table of paths and labels as --train, with a first row such as `file,label`."
            )
    if not isinstance(splits[0], ImageSet):
        return
    if len(names[0]) < 2:
        alike = "are all of one class" if settings.has_classes else "all have the same label"
        raise UsageError(f"The training images {alike}, so there is nothing to tell apart.")
    if settings.has_classes and not names[0] & names[-1]:
        raise UsageError(f"The test images share no class with the training images: {min(names[-1])!r} is not one.")


def check_cross_validation(split: Split, source: Source) -> None:
    if not isinstance(split, ImageSet) or len(labelled_rows(split)) > MAX_CROSS_VALIDATED:
        raise UsageError(f"{source.location} has no test split. It has {', '.join(source.splits)}. {GIVE_TEST}")


def first_images(split: Split) -> ImageSet:
    return split if isinstance(split, ImageSet) else split.head(STREAMED_LABELS_CHECKED)
