"""The fixed samples on which a run is scored. They are decoded once, and shared out among the processes."""

import math
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from ...common.errors import JepaError, UsageError
from ...data.formats import UnreadableImage
from ...data.image_set import UNLABELLED, ImageSet, Item
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.unreadable import UnreadableFiles
from ...data.video.reading import ClipReader
from ..evaluator import Subject
from .labelled_features import LabelledFeatures, class_numbers

MAX_CLIP_BYTES = 2 * 2**30
QUERY_SHARE = 0.2  # of the labelled training images, when there are no others to classify
UNLABELLED_IMAGES = 256


class EvalSubset:
    """The samples that a run is evaluated on. `items` holds a bank of training images, then the queries to classify."""

    def __init__(self, train: ImageSet, held_out: ImageSet | None, reader: ImageReader, batch_size: int) -> None:
        self.reader, self.batch_size = reader, batch_size
        self.has_labels = (
            train.labels is not None and len(np.unique(train.labels.ids[train.labels.ids != UNLABELLED])) > 1
        )
        bank_size, query_size = subset_sizes(reader)
        given = sample_items(held_out, query_size, labelled=True) if held_out and self.has_labels else []
        wanted = bank_size + (0 if given else query_size) if self.has_labels else min(UNLABELLED_IMAGES, bank_size)
        queries, query_views, self.unreadable_held_out = read_views(given, reader)
        bank, bank_views, self.unreadable = read_views(sample_items(train, wanted, self.has_labels), reader)
        self.items = bank + queries
        self.views = (bank_views, query_views)
        self.has_held_out = bool(given)
        self.queries = (
            len(queries) if given else max(1, len(bank) - bank_size, min(query_size, int(QUERY_SHARE * len(bank))))
        )
        if not self.items or (self.has_labels and not 0 < self.queries < len(self.items)):
            failures = UnreadableFiles(0, self.unreadable_held_out or self.unreadable)
            raise failures.error(f"Too few {reader.settings.noun} can be read to measure the run on")

        labels = [item.label for item in self.items]
        self.labels = class_numbers(labels, list(dict.fromkeys(labels[: -self.queries])))
        if self.has_held_out and (self.labels[-self.queries :] < 0).all():
            raise UsageError(
                f"The evaluation images share no class with the training images: they have {labels[-1]!r} "
                f"and so on, in place of {labels[0]!r} and so on."
            )
        self._features: WeakKeyDictionary[Subject, Tensor] = WeakKeyDictionary()

    def describe(self) -> str:
        noun = self.reader.settings.noun
        queries = f"{self.queries:,} {'held-out' if self.has_held_out else 'other training'} {noun}"
        return f"{queries} against {len(self.items) - self.queries:,} training {noun}"

    def features(self, subject: Subject) -> Tensor:
        """Return the mean-pooled features of each item. They are cached, so each subject runs only once."""
        if subject not in self._features:
            self._features[subject] = map_views(
                lambda views: subject.encode(views, "mean"), self.views, self.batch_size
            )
        return self._features[subject]

    def map_tokens(self, subject: Subject, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function`, from tokens (batch, cells, width) to (batch, width), to all items, and cache `features`."""

        def with_mean(views: Tensor) -> Tensor:
            tokens = subject.encode(views, "dense").flatten(1, -2)
            return torch.cat([tokens.mean(1), function(tokens)], dim=1)

        self._features[subject], rows = map_views(with_mean, self.views, self.batch_size).chunk(2, dim=1)
        if not self._features[subject].isfinite().all():
            raise JepaError("Training diverged: the encoder's features are not finite. Try a lower --learning_rate.")
        return rows

    def map_queries(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to the views of the queries, or to those of all items if there are no labels."""
        if self.has_held_out:
            return map_views(function, self.views[1:], self.batch_size)
        return map_views(function, self.views, self.batch_size)[-self.queries if self.has_labels else 0 :]

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.items) - self.queries, self.queries

    def train_and_test(self, subject: Subject) -> tuple[LabelledFeatures, LabelledFeatures]:
        rows = LabelledFeatures.of(self.features(subject).numpy(), self.labels, PartialState().device)
        is_query = np.arange(len(rows)) >= len(rows) - self.queries
        return rows.take(~is_query), rows.take(is_query)

    def protocol(self, method: str, is_pooled: bool) -> str:
        return f"{self.describe()}; mean token; {method}"


@torch.no_grad()
def map_views(function: Callable[[Tensor], Tensor], groups: Sequence[list[Tensor]], batch_size: int) -> Tensor:
    """Apply `function` in batches to `groups` of views from `read_views`, and gather all processes' rows in order."""
    parts = []
    for views in groups:
        batches = (torch.stack(views[start : start + batch_size]) for start in range(0, len(views), batch_size))
        parts += gather_object([function(batch).cpu().numpy() for batch in batches])
    return torch.from_numpy(np.concatenate(parts))


def subset_sizes(reader: ImageReader) -> tuple[int, int]:
    """Return the sizes of the kNN bank and query set. For video, the defaults shrink until the clips fit in memory."""
    settings = reader.settings
    sizes = settings.knn_bank_size, settings.knn_query_size
    if not isinstance(reader, ClipReader) or settings.changed(("knn_bank_size", "knn_query_size")):
        return sizes
    share = min(1, MAX_CLIP_BYTES / (sum(sizes) * reader.num_frames * 3 * reader.image_size**2))
    return math.ceil(share * sizes[0]), math.ceil(share * sizes[1])


def read_views(items: list[Item], reader: ImageReader) -> tuple[list[Item], list[Tensor], dict[str, str]]:
    """Decode `items`. Return the readable ones, this process's share of their views, and the errors of the others."""
    views, failures = [], []
    with PartialState().split_between_processes(items) as own_items:
        for item in own_items:
            try:
                views.append(reader.read_view(item))
            except UnreadableImage as error:
                failures.append((item.name, str(error)))
    failed = dict(gather_object(failures))
    return [item for item in items if item.name not in failed], views, failed


def sample_items(images: ImageSet, most: int, labelled: bool) -> list[Item]:
    """Sample up to `most` items, independently of the run's seed, so that the scores of runs can be compared."""
    rows = np.arange(len(images))
    if labelled:
        rows = rows[images.labels.ids != UNLABELLED] if images.labels else rows[:0]
    return [images.item(int(row)) for row in generator(0, Purpose.SUBSET).permutation(rows)[:most]]
