"""The features of whole splits, for a model and its baselines. They are kept on disk, so memory does not bound them."""

from collections.abc import Iterator, Sequence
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
from ...data.table import Item, SampleTable
from ..evaluator import Subject
from .extraction import Extractor, report_unreadable
from .feature_files import ArrayFile
from .labelled_features import Splits, Tokens
from .pixels import thumbnails_of
from .probe_split import ProbeSplit

MAX_CACHED_TOKEN_VALUES = 500_000_000


@dataclass(frozen=True)
class StoredFeatures:
    """The features of the labelled, readable samples of `eval` and `predict`, for each subject of `extract`."""

    rows: SampleTable
    split: ProbeSplit
    features: dict[Subject, np.ndarray]
    extract: Extractor
    pooling: str = ""  # for the protocol, unless each model has its own
    views: str = ""  # a video's clips and crops, in words

    @classmethod
    def of(cls, splits: Sequence[Split], extract: Extractor, pixels: Subject, scratch: Path) -> "StoredFeatures | None":
        """Extract a training split and any test split to `scratch`, decoding each image once.

        Every process must call this, and only the main one gets the result. `pixels` is the raw-pixel baseline.
        """
        settings, is_main, thumbnails = extract.reader.settings, PartialState().is_main_process, thumbnails_of(pixels)
        extract = replace(extract, subjects=[*extract.subjects, thumbnails])
        files = [ArrayFile(scratch / f"{number}.npy") for number in range(len(extract.subjects))] if is_main else []
        parts = [_extract(split, name, extract, files) for split, name in zip(splits, ("train", "test"), strict=False)]
        if len(parts) == 1 and len(parts[0].class_names()) < 2:
            raise UsageError(
                f"The {settings.noun} that can be read all have the same label, so there is nothing to tell apart."
            )
        if not is_main:
            return None  # Waiting for the probes could exceed the process group's timeout.
        features = {
            subject: np.load(file.finish(), mmap_mode="r")
            for subject, file in zip(extract.subjects, files, strict=True)
        }
        small = features[thumbnails]
        if small.ndim == 2:  # Where only features are left, they must show the copies.
            small = small[..., None, None]
        split = ProbeSplit.of(parts[0], parts[1] if parts[1:] else None, small, settings)
        return cls(SampleTable.joined(parts, ["train", "test"][: len(parts)]), split, features, extract)

    def train_and_test(self, subject: Subject) -> Splits:
        tokens = _TokensOnDemand(self.rows, replace(self.extract, subjects=[subject], pooling="tokens"))
        return self.split.train_and_test(self.features[subject], tokens)

    def protocol(self, method: str, is_pooled: bool) -> str:
        pooling = f"pooling: {self.pooling}" if is_pooled and self.pooling else ""
        return "; ".join(filter(None, [method, pooling, self.views]))


def _extract(split: Split, name: str, extract: Extractor, files: Sequence[ArrayFile]) -> SampleTable:
    """Add the features of the labelled, readable samples to `files`, and return those samples."""
    items: list[Item] = []
    unreadable, unlabelled = UnreadableFiles(extract.reader.settings.max_unreadable), 0
    for batch in extract(split, unreadable, name):
        kept = [row for row, item in enumerate(batch.items) if item.label is not None]
        unlabelled += len(batch.items) - len(kept)
        items += (batch.items[row] for row in kept)
        for file, features in zip(files, batch.features, strict=False):
            file.append(features[kept])
    if not items:
        raise unreadable.error(f"None of the {name} images can be read")
    report_unreadable(unreadable)
    if unlabelled:
        say(f"Left out {unlabelled:,} {name} images that have no label.")
    if not isinstance(split, SampleTable):
        return SampleTable.of(items)
    row_of = {name: row for row, name in enumerate(split.names())}
    return split.take([row_of[item.name] for item in items])  # with their files, which show the groups


@dataclass(frozen=True)
class _TokensOnDemand:
    """A `TokenSource` that caches tokens in memory if they fit, and otherwise encodes them again for each pass."""

    rows: SampleTable
    extract: Extractor

    @property
    def batch_size(self) -> int:
        return self.extract.batch_size

    def of_rows(self, rows: np.ndarray) -> Tokens:
        images, size, device = self.rows.take(rows), self.batch_size, PartialState().device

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
