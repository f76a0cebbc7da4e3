"""The fixed samples on which a run is scored. They are decoded once, and shared out among the processes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from ...common.errors import JepaError, UsageError
from ...data.formats import UnreadableFiles, UnreadableImage
from ...data.groups import divided_near
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.table import Item, SampleTable
from ...data.targets import Targets
from ...data.video.reading import ClipReader
from ...hub.usage import POOLING_WORDS, TIME_POOLING_WORDS
from ...models.time_pooling import pool_time
from ..evaluator import Subject
from .labelled_features import FOLDS, MAX_CROSS_VALIDATED, Splits
from .pixels import LARGEST_SIDE, pixel_baseline, pixel_features, thumbnails, view_side
from .probe_split import ProbeSplit

QUERY_SHARE = 0.2  # of the labelled training images, when there are no others to classify
UNLABELLED_IMAGES = 256
IMAGES_AT_ONCE = 16
MAX_CLIP_BYTES = 2 * 2**30
MIN_CLASSES, MIN_PER_CLASS = 100, 3  # in a bank that is too small for all classes
MIN_BANK_SIZE = MIN_CLASSES * MIN_PER_CLASS
PIXEL_VALUES = 3 * 32 * 32
SECONDS_PER_PRODUCT = 1e-8  # of a sample, a feature and a class, over a whole fit: 600 operations at 60 GFLOP/s


class FeaturesNotFinite(JepaError):
    """The monitor, which knows the step, says why."""


class EvalSubset:
    """The samples that a run is evaluated on. `split` divides its `items` into a bank and the queries to classify.

    If there are few labels and none is held out, every item is a query, and the probes are cross-validated.
    """

    def __init__(
        self,
        train: SampleTable,
        held_out: SampleTable | None,
        reader: ImageReader,
        batch_size: int,
        may_cross_validate: bool = True,
        always_cross_validates: bool = False,  # also where the sizes of the bank and the queries made the labels few
        pooling: str = "mean",
        time_pooling: str = "mean",
    ) -> None:
        self.reader, self.batch_size, self.pooling, self.time_pooling = reader, batch_size, pooling, time_pooling
        self.has_only_held_out_labels = len(train.class_names()) < 2 <= len(held_out.class_names() if held_out else ())
        if held_out and self.has_only_held_out_labels:
            train, held_out = held_out, None
        bank_size, query_size = subset_sizes(reader)
        has_classes, self.has_labels = reader.settings.has_classes, len(train.class_names()) > 1
        self.all_classes = len(train.class_names()) if has_classes else 0
        self.classes = classes_to_score(train, bank_size) if has_classes else []
        if len(self.classes) < self.all_classes:
            train, held_out = only_classes(train, self.classes), held_out and only_classes(held_out, self.classes)

        given = sample_items(held_out, query_size, labelled=True) if held_out and self.has_labels else []
        wanted = bank_size + (0 if given else query_size) if self.has_labels else min(UNLABELLED_IMAGES, bank_size)
        self.pixels = pixel_baseline(view_side(train, reader) if self.has_labels else LARGEST_SIDE)
        small_queries, small_bank = list[Tensor](), list[Tensor]()  # the views of the pixel baseline
        queries, query_views, self.unreadable_held_out = read_views(given, reader, self._keeper(small_queries))
        sampled = sample_items(train, wanted, self.has_labels)
        bank, bank_views, self.unreadable = read_views(sampled, reader, self._keeper(small_bank))
        if self.has_only_held_out_labels:
            self.unreadable, self.unreadable_held_out = {}, self.unreadable
        self.views, self.has_held_out = (bank_views, query_views), bool(given)
        self.items, self._features = bank + queries, WeakKeyDictionary[Subject, Tensor]()
        if not bank or (self.has_labels and (len(self.items) < 2 or (given and not queries))):
            failures = UnreadableFiles(0, self.unreadable_held_out or self.unreadable)
            raise failures.error(f"Too few {reader.settings.noun} can be read to measure the run on")
        if not self.has_labels:
            rows = np.arange(len(bank))
            self.split = ProbeSplit(reader.settings.label_type, [item.label for item in bank], rows, rows, rows, False)
            return

        small = (small_bank, small_queries)
        self._features[self.pixels] = map_views(pixel_features, small, batch_size)
        pictures, test = map_views(thumbnails, small, batch_size).numpy(), SampleTable.of(queries) if given else None
        self.split = ProbeSplit.of(SampleTable.of(bank), test, pictures, reader.settings)
        most = min(MAX_CROSS_VALIDATED, len(bank) if always_cross_validates else min(query_size, bank_size))
        if not given and not (may_cross_validate and len(bank) <= most):
            count = max(1, len(bank) - bank_size, min(query_size, int(QUERY_SHARE * len(bank))))
            self.split = self.split.divided(*divided_near(self.split.groups, count))
        if given and self.split.unknown == len(self.split.scored):
            raise UsageError(
                f"The evaluation images share no class with the training images: they have {queries[-1].label!r} "
                f"and so on, in place of {bank[0].label!r} and so on."
            )

    def _keeper(self, views: list[Tensor]) -> Callable[[Tensor], None] | None:
        return (lambda image: views.append(self.pixels.prepare(image).clone())) if self.has_labels else None

    def describe(self) -> str:
        noun, split = self.reader.settings.noun, self.split
        bank, queries = len(split.fitted), len(split.scored)
        kind = "evaluation" if self.has_only_held_out_labels else "training"
        text = (
            f"{queries:,} {'held-out' if self.has_held_out else f'other {kind}'} {noun} against {bank:,} {kind} {noun}"
        )
        if split.is_cross_validated:
            text = f"{queries:,} labelled {kind} {noun}, each against the others"
        if (groups := split.group_count) < queries:
            text += f", in {groups:,} groups"
        if split.leaks and not np.isin(split.scored_groups, split.groups[split.fitted]).any():
            text += f", without {split.leaks:,} that have copies among those"
        if len(self.classes) < self.all_classes:
            text += f", from {len(self.classes):,} of the {self.all_classes:,} classes"
        return text

    def probe_seconds(self) -> float:
        split = self.split
        return probe_seconds(len(split.fitted), len(self.classes or split.targets.names), split.is_cross_validated)

    def features(self, subject: Subject) -> Tensor:
        """Return the pooled features of each item. They are cached, so each subject runs only once."""
        if subject not in self._features:
            self._features[subject] = map_views(
                lambda views: subject.encode(views, self.pooling), self.views, self.batch_size
            )
        return self._features[subject]

    def extract(self, subject: Subject, image_size: int) -> None:
        """Compute the `features` of a subject that prepares each image itself, for a model of `image_size`."""
        settings = self.reader.settings
        settings = settings.model_copy(update={"shrink_to": settings.shrink_to and 2 * image_size})
        reader = (
            replace(self.reader, settings=settings)
            if settings.is_video
            else ImageReader(settings, self.reader.image_size)
        )
        with PartialState().split_between_processes(self.items) as items:
            parts = [items[start : start + IMAGES_AT_ONCE] for start in range(0, len(items), IMAGES_AT_ONCE)]
            batches = (torch.stack([subject.prepare(reader.read(item)) for item in part]) for part in parts)
            own = [subject.encode(batch, self.pooling).float().cpu().numpy() for batch in batches]
        self._features[subject] = torch.from_numpy(np.concatenate(gather_object(own)))

    def map_tokens(self, subject: Subject, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function`, from tokens (batch, cells, width) to (batch, width), to all items, and cache `features`."""

        def with_pooled(views: Tensor) -> Tensor:
            if self.pooling == "mean":
                tokens = subject.encode(views, "dense").flatten(-3, -2)
                pooled = tokens.mean(dim=-2)
            else:
                both = subject.encode(views, f"{self.pooling}+dense")
                pooled, tokens = both[..., 0, :], both[..., 1:, :]
            if self.reader.settings.is_video:
                pooled = pool_time(pooled, self.time_pooling)
            rows = function(tokens.flatten(1, -2))
            return torch.cat([pooled.unflatten(1, (-1, rows.shape[1])), rows[:, None]], dim=1)

        stacked = map_views(with_pooled, self.views, self.batch_size)
        self._features[subject], rows = stacked[:, :-1].flatten(1), stacked[:, -1]
        if not self._features[subject].isfinite().all():
            raise FeaturesNotFinite
        return rows

    def map_queries(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to the views of the queries, or to those of all items if there are no labels."""
        if self.has_held_out:
            return map_views(function, self.views[1:], self.batch_size)[self.split.scored - len(self.split.fitted)]
        return map_views(function, self.views, self.batch_size)[self.split.scored]

    def train_and_test(self, subject: Subject) -> Splits:
        return self.split.train_and_test(self.features(subject).numpy())

    def protocol(self, method: str, is_pooled: bool) -> str:
        in_time = f", as {TIME_POOLING_WORDS[self.time_pooling]}" if self.time_pooling != "mean" else ""
        return f"{self.describe()}; {POOLING_WORDS[self.pooling]}{in_time}; {method}"


@torch.no_grad()
def map_views(function: Callable[[Tensor], Tensor], groups: Sequence[list[Tensor]], batch_size: int) -> Tensor:
    """Apply `function` in batches to `groups` of views from `read_views`, and gather all processes' rows in order."""
    parts = []
    for views in groups:
        batches = (torch.stack(views[start : start + batch_size]) for start in range(0, len(views), batch_size))
        parts += gather_object([function(batch).cpu().numpy() for batch in batches])
    return torch.from_numpy(np.concatenate(parts))


def read_views(
    items: list[Item], reader: ImageReader, on_image: Callable[[Tensor], None] | None = None
) -> tuple[list[Item], list[Tensor], dict[str, str]]:
    """Decode `items`. Return the readable ones, this process's share of their views, and the errors of the others."""
    views, failures = [], []
    with PartialState().split_between_processes(items) as own_items:
        for item in own_items:
            try:
                image = reader.read(item)
            except UnreadableImage as error:
                failures.append((item.name, str(error)))
                continue
            views.append(reader.view_of(image))
            if on_image:
                on_image(image)
    failed = dict(gather_object(failures))
    return [item for item in items if item.name not in failed], views, failed


def sample_items(images: SampleTable, most: int, labelled: bool) -> list[Item]:
    """Sample up to `most` items, independently of the run's seed, so that the scores of runs can be compared."""
    rows = images.labelled_rows() if labelled else np.arange(len(images))
    return [images.item(int(row)) for row in generator(0, Purpose.SUBSET).permutation(rows)[:most]]


def subset_sizes(reader: ImageReader) -> tuple[int, int]:
    """Return the sizes of the kNN bank and query set. For video, the defaults shrink until the clips fit in memory."""
    settings = reader.settings
    sizes = settings.knn_bank_size, settings.knn_query_size
    if not isinstance(reader, ClipReader) or settings.changed(("knn_bank_size", "knn_query_size")):
        return sizes
    share = min(1, MAX_CLIP_BYTES / (sum(sizes) * reader.num_frames * 3 * reader.image_size**2))
    return math.ceil(share * sizes[0]), math.ceil(share * sizes[1])


def probe_seconds(samples: int, classes: int, is_cross_validated: bool = False) -> float:
    """Estimate a CPU's time for the linear probe on raw pixels, which is the costliest part of scoring."""
    width = FOLDS * min(samples, PIXEL_VALUES) if is_cross_validated else PIXEL_VALUES
    return samples * width * classes * SECONDS_PER_PRODUCT


def affordable_bank_size(train: SampleTable, targets: Targets, bank_size: int, seconds: float) -> int:
    """Halve `bank_size` until the probes can be fitted in about `seconds`, or no further halving makes sense."""
    labelled = len(train.labelled_rows())
    while bank_size > MIN_BANK_SIZE:
        outputs = classes_to_score(train, bank_size) if targets.label_type == "multiclass" else targets.names
        if probe_seconds(min(bank_size, labelled), len(outputs)) <= seconds:
            break
        bank_size = max(MIN_BANK_SIZE, bank_size // 2)
    return bank_size


def classes_to_score(train: SampleTable, bank_size: int) -> list[str]:
    """All classes, or a seeded choice of them if the bank would hold too few samples of each to vote."""
    names = sorted(train.class_names())
    chosen = generator(0, Purpose.SUBSET).permutation(len(names))[: max(MIN_CLASSES, bank_size // MIN_PER_CLASS)]
    return [names[number] for number in sorted(chosen)]


def only_classes(images: SampleTable, classes: Sequence[str]) -> SampleTable:
    """The samples of these classes, or all samples if there is none."""
    wanted, labels = set(classes), images.labels
    if labels is None:
        return images
    rows = np.flatnonzero(np.isin(labels.ids, [number for number, name in enumerate(labels.names) if name in wanted]))
    return images.take(rows) if len(rows) else images
