"""The features of whole splits, for a model and its baselines. They are kept on disk, so memory does not bound them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from ...common.console import say
from ...common.errors import UsageError
from ...data.formats import UnreadableFiles
from ...data.groups import scored_groups, without_leaks
from ...data.sources.source import Split
from ...data.table import Item, SampleTable
from ...data.targets import Targets
from ..evaluator import Subject
from .extraction import Extractor, report_unreadable
from .feature_files import ArrayFile
from .labelled_features import LabelledFeatures, Queries, Tokens

MAX_CACHED_TOKEN_VALUES = 500_000_000


@dataclass(frozen=True)
class StoredSplit:
    """The features and labels of a split's labelled, readable images. Only the main process has the features."""

    rows: SampleTable
    features: dict[Subject, np.ndarray]
    extract: Extractor

    @classmethod
    def extract_from(cls, split: Split, name: str, extract: Extractor, scratch: Path) -> "StoredSplit":
        """Extract all subjects' features to `scratch`, decoding each image once. Every process must call this."""
        kept_here = extract.subjects if PartialState().is_main_process else ()
        files = {subject: ArrayFile(scratch / f"{name}-{number}.npy") for number, subject in enumerate(kept_here)}
        items: list[Item] = []
        unreadable, unlabelled = UnreadableFiles(extract.reader.settings.max_unreadable), 0
        for batch in extract(split, unreadable, name):
            kept = [row for row, item in enumerate(batch.items) if item.label is not None]
            unlabelled += len(batch.items) - len(kept)
            items += (batch.items[row] for row in kept)
            for file, features in zip(files.values(), batch.features, strict=False):
                file.append(features[kept])
        if not items:
            raise unreadable.error(f"None of the {name} images can be read")
        report_unreadable(unreadable)
        if unlabelled:
            say(f"Left out {unlabelled:,} {name} images that have no label.")
        stored = {subject: np.load(file.finish(), mmap_mode="r") for subject, file in files.items()}
        rows = SampleTable.of(items)
        if isinstance(split, SampleTable):  # with their files, which show the groups
            row_of = {name: row for row, name in enumerate(split.names())}
            rows = split.take([row_of[item.name] for item in items])
        return cls(rows, stored, extract)

    def labelled(self, subject: Subject, targets: Targets, groups: np.ndarray) -> LabelledFeatures:
        tokens = _TokensOnDemand(self, replace(self.extract, subjects=[subject], pooling="tokens"))
        labels = targets.encode(self.rows.all_labels())
        return LabelledFeatures.of(self.features[subject], labels, PartialState().device, tokens, groups)


class StoredSplits:
    """The train and any test split of `eval` and `predict`. `views` describes a video's clips and crops."""

    def __init__(self, train: StoredSplit, test: StoredSplit | None, thumbnails: Subject, views: str = "") -> None:
        self.train, self.test, self.views, self.pooling = train, test, views, train.extract.pooling
        settings, parts = train.extract.reader.settings, [train, test] if test else [train]
        fitted, tested = list(map(str, train.rows.all_labels())), test.rows.all_labels() if test else []
        self.targets = Targets.of(settings.label_type, [*sorted(fitted), *([] if settings.has_classes else tested)])
        if test is None and len(set(fitted)) < 2:
            raise UsageError(
                f"The {settings.noun} that can be read all have the same label, so there is nothing to tell apart."
            )

        pictures = np.concatenate([part.features[thumbnails] for part in parts])
        groups, self.warnings = scored_groups([part.rows for part in parts], pictures, settings)
        self.groups = np.split(groups, [len(fitted)])
        self.leaks = int(np.isin(self.groups[1], self.groups[0]).sum())
        self.queries = Queries([*fitted], self.groups[0], True)
        if test:
            self.scored, warnings = without_leaks(self.groups[0], self.groups[1], test.rows, settings)
            self.warnings += warnings
            self.queries = Queries([tested[row] for row in self.scored], self.groups[1][self.scored], False)
        self.sizes = len(fitted), len(self.queries.labels)
        if settings.has_classes and not test and (lone := self.queries.groups_by_class().count(1)):
            self.warnings.append(f"{lone:,} classes have only one sample or group, and so always count as misses.")
        if settings.has_classes and (unknown := int((self.targets.encode(self.queries.labels) < 0).sum())):
            self.warnings.append(f"{unknown:,} test images are of classes with no training image, and count as misses.")

    def train_and_test(self, subject: Subject) -> tuple[LabelledFeatures, LabelledFeatures | None]:
        test = self.test.labelled(subject, self.targets, self.groups[1]).take(self.scored) if self.test else None
        return self.train.labelled(subject, self.targets, self.groups[0]), test

    def protocol(self, method: str, is_pooled: bool) -> str:
        pooling = f"pooling: {self.pooling}" if is_pooled and self.pooling else ""
        return "; ".join(filter(None, [method, pooling, self.views]))


@dataclass(frozen=True)
class _TokensOnDemand:
    """A `TokenSource` that caches tokens in memory if they fit, and otherwise encodes them again for each pass."""

    stored: StoredSplit
    extract: Extractor

    @property
    def batch_size(self) -> int:
        return self.extract.batch_size

    def of_rows(self, rows: np.ndarray) -> Tokens:
        images, size, device = self.stored.rows.take(rows), self.batch_size, PartialState().device

        def encoded(order: np.ndarray) -> Iterator[tuple[Tensor, np.ndarray]]:
            failures = UnreadableFiles(1)
            for number, batch in enumerate(self.extract(images.take(order), failures)):
                if failures.reasons:
                    raise failures.error("Images that could be read a moment ago no longer can")
                yield torch.as_tensor(batch.features[0], device=device), order[number * size : (number + 1) * size]

        if next(encoded(np.arange(1)))[0].numel() * len(rows) > MAX_CACHED_TOKEN_VALUES:
            return encoded
        cache = torch.cat([tokens.cpu() for tokens, _ in encoded(np.arange(len(rows)))])
        return lambda order: ((cache[part].to(device), part) for part in np.split(order, range(size, len(order), size)))
