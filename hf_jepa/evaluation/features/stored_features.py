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
from ...data.sources.source import Split
from ...data.table import SampleTable
from ...data.targets import Targets
from ..evaluator import Subject
from .extraction import Extractor, report_unreadable
from .feature_files import ArrayFile
from .labelled_features import LabelledFeatures, Tokens

MAX_CACHED_TOKEN_VALUES = 500_000_000


@dataclass(frozen=True)
class StoredSplit:
    """The features and labels of a split's labelled, readable images. Only the main process has the features."""

    split: Split
    names: list[str]
    labels: list[str]
    features: dict[Subject, np.ndarray]
    extract: Extractor

    @classmethod
    def extract_from(cls, split: Split, name: str, extract: Extractor, scratch: Path) -> "StoredSplit":
        """Extract all subjects' features to `scratch`, decoding each image once. Every process must call this."""
        kept_here = extract.subjects if PartialState().is_main_process else ()
        files = {subject: ArrayFile(scratch / f"{name}-{number}.npy") for number, subject in enumerate(kept_here)}
        names: list[str] = []
        labels: list[str] = []
        unreadable, unlabelled = UnreadableFiles(extract.reader.settings.max_unreadable), 0
        for batch in extract(split, unreadable, name):
            kept = [row for row, item in enumerate(batch.items) if item.label is not None]
            unlabelled += len(batch.items) - len(kept)
            names += [batch.items[row].name for row in kept]
            labels += [str(batch.items[row].label) for row in kept]
            for file, features in zip(files.values(), batch.features, strict=False):
                file.append(features[kept])
        if not names:
            raise unreadable.error(f"None of the {name} images can be read")
        report_unreadable(unreadable)
        if unlabelled:
            say(f"Left out {unlabelled:,} {name} images that have no label.")
        stored = {subject: np.load(file.finish(), mmap_mode="r") for subject, file in files.items()}
        return cls(split, names, labels, stored, extract)

    def labelled(self, subject: Subject, targets: Targets) -> LabelledFeatures:
        tokens = _TokensOnDemand(self, replace(self.extract, subjects=[subject], pooling="tokens"))
        labels = targets.encode(self.labels)
        return LabelledFeatures.of(self.features[subject], labels, PartialState().device, tokens)


class StoredSplits:
    """The train and test splits for the probes of `hf-jepa eval`. `views` describes a video's clips and crops."""

    def __init__(self, train: StoredSplit, test: StoredSplit | None, views: str = "") -> None:
        self.train, self.test, self.views, self.pooling = train, test, views, train.extract.pooling
        self.sizes = len(train.names), len((test or train).names)
        settings, tested = train.extract.reader.settings, test.labels if test else []
        self.targets = Targets.of(settings.label_type, sorted(train.labels) + ([] if settings.has_classes else tested))
        if test is None and len(set(train.labels)) < 2:
            raise UsageError("The images that can be read are all of one class, so there is nothing to tell apart.")
        if settings.has_classes and (unknown := int((self.targets.encode(tested) < 0).sum())):
            say(f"Warning: {unknown:,} test images are of classes with no training image, and count as misses.")

    def train_and_test(self, subject: Subject) -> tuple[LabelledFeatures, LabelledFeatures | None]:
        test = self.test.labelled(subject, self.targets) if self.test else None
        return self.train.labelled(subject, self.targets), test

    def protocol(self, method: str, is_pooled: bool) -> str:
        return "; ".join(filter(None, [method, f"pooling: {self.pooling}" * is_pooled, self.views]))


@dataclass(frozen=True)
class _TokensOnDemand:
    """A `TokenSource` that caches tokens in memory if they fit, and otherwise encodes them again for each pass."""

    stored: StoredSplit
    extract: Extractor

    @property
    def batch_size(self) -> int:
        return self.extract.batch_size

    def of_rows(self, rows: np.ndarray) -> Tokens:
        images, size, device = self.stored.split, self.batch_size, PartialState().device
        assert isinstance(images, SampleTable)
        index_of = {item.name: index for index, item in enumerate(images.items())}
        indices = np.array([index_of[self.stored.names[row]] for row in rows])

        def encoded(order: np.ndarray) -> Iterator[tuple[Tensor, np.ndarray]]:
            failures = UnreadableFiles(1)
            for number, batch in enumerate(self.extract(images.take(indices[order]), failures)):
                if failures.reasons:
                    raise failures.error("Images that could be read a moment ago no longer can")
                yield torch.as_tensor(batch.features[0], device=device), order[number * size : (number + 1) * size]

        if next(encoded(np.arange(1)))[0].numel() * len(rows) > MAX_CACHED_TOKEN_VALUES:
            return encoded
        cache = torch.cat([tokens.cpu() for tokens, _ in encoded(np.arange(len(rows)))])
        return lambda order: ((cache[part].to(device), part) for part in np.split(order, range(size, len(order), size)))
