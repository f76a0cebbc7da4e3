"""Features on disk for an encoder and its two baselines, and the probes over them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from ..common.console import say
from ..data.image_set import ImageSet, Subset
from ..data.settings import DataSettings
from ..data.sources.source import Split
from ..data.unreadable import UnreadableFiles
from ..evaluation.features.extraction import Extractor
from ..evaluation.features.feature_files import ArrayFile
from ..evaluation.features.labelled_features import Rows, of_each_class, repeated_rows
from ..evaluation.probes import attentive, knn, linear
from ..evaluation.report.tables import SUBJECTS, scores_with_intervals
from .shared import name_unreadable

MOST_CACHED_TOKEN_VALUES = 500_000_000


@dataclass(frozen=True)
class Stored:
    """The labelled, readable images of a split, and on the main process their features, for each of `SUBJECTS`."""

    split: Split
    ids: list[str | int]
    labels: list[str]
    features: list[np.ndarray]


def store_features(split: Split, name: str, extract: Extractor, settings: DataSettings, scratch: Path) -> Stored:
    """On disk, so that their number is not bounded by memory."""
    files = (
        [ArrayFile(scratch / f"{name}-{subject}.npy") for subject in SUBJECTS] if PartialState().is_main_process else []
    )
    ids: list[str | int] = []
    labels: list[str] = []
    unreadable, unlabelled = UnreadableFiles(settings.max_unreadable), 0
    for batch in extract(split, unreadable, name):
        kept = [row for row, item in enumerate(batch.items) if item.label is not None]
        unlabelled += len(batch.items) - len(kept)
        ids += [batch.items[row].id for row in kept]
        labels += [str(batch.items[row].label) for row in kept]
        for file, features in zip(files, batch.features, strict=False):
            file.append(features[kept])
    if not ids:
        raise unreadable.error(f"None of the {name} images can be read")
    name_unreadable(unreadable)
    if unlabelled:
        say(f"Left out {unlabelled:,} {name} images that have no label.")
    return Stored(split, ids, labels, [np.load(file.finish(), mmap_mode="r") for file in files])


class Probing:
    def __init__(
        self,
        train: Stored,
        test: Stored,
        extract: Extractor,
        tokenizers: list[Callable[[list[Tensor]], Tensor]],
        device: torch.device,
    ) -> None:
        self.train, self.test, self.extract, self.tokenizers, self.device = train, test, extract, tokenizers, device
        number = {name: index for index, name in enumerate(sorted(set(train.labels)))}
        self.train_labels, self.test_labels = (
            np.array([number.get(name, -1) for name in each.labels]) for each in (train, test)
        )
        if unknown := int((self.test_labels < 0).sum()):
            say(f"Warning: {unknown:,} test images are of classes with no training image, and count as misses.")
        self.repeated = repeated_rows(
            Rows.of(train.features[-1], self.train_labels), Rows.of(test.features[-1], self.test_labels)
        )
        if self.repeated:
            say(f"Warning: {self.repeated:,} test images are also training images, which flatters the scores.")

    def results(self, probes: Sequence[str], amounts: dict[str, float], pooling: str) -> dict[str, Any]:
        results = self._scores(probes, np.arange(len(self.train_labels)))
        protocols = {
            "knn": f"{knn.PROTOCOL}; pooling: {pooling}",
            "linear": f"{linear.PROTOCOL}, the L2 penalty chosen on a fifth of the training images; pooling: {pooling}",
            "attentive": attentive.PROTOCOL,
        }
        results |= {"test_images": len(self.test_labels), "protocols": {probe: protocols[probe] for probe in probes}}
        results["repeated_test_images"] = self.repeated
        if amounts:
            chosen = {
                name: np.flatnonzero(of_each_class(self.train_labels, amount)) for name, amount in amounts.items()
            }
            results["low_shot"] = {name: self._scores(probes, rows) for name, rows in chosen.items()}
        return results

    def _scores(self, probes: Sequence[str], rows: np.ndarray) -> dict[str, Any]:
        scores = {
            subject: {probe: self._score(probe, index, rows) for probe in probes}
            for index, subject in enumerate(SUBJECTS)
        }
        return scores_with_intervals(scores, len(self.test_labels)) | {"train_images": len(rows)}

    def _score(self, probe: str, subject: int, rows: np.ndarray) -> float:
        say(f"Fitting the {probe} probe ({list(SUBJECTS)[subject]}, {len(rows):,} images)")
        if probe == "attentive":
            train_tokens = self._tokens(self.train, rows, subject)
            test_tokens = self._tokens(self.test, np.arange(len(self.test_labels)), subject)
            return attentive.attentive_accuracy(
                train_tokens, self.train_labels[rows], test_tokens, self.test_labels, self.extract.batch_size
            )
        train = Rows.of(self.train.features[subject], self.train_labels, self.device).take(rows)
        test = Rows.of(self.test.features[subject], self.test_labels, self.device)
        if probe == "knn":
            return knn.knn_accuracy(train, test)
        return linear.LinearProbe(train).fit(linear.choose_strength(train)).accuracy(test)

    def _tokens(self, stored: Stored, rows: np.ndarray, subject: int) -> attentive.Tokens:
        """Kept in memory if they are few, and otherwise encoded again for each pass."""
        images = stored.split
        assert isinstance(images, ImageSet)
        index_of = {images.id(index): index for index in range(len(images))}
        indices = np.array([index_of[stored.ids[row]] for row in rows])
        extract = replace(self.extract, encode=lambda inputs: [self.tokenizers[subject](inputs)])
        size = extract.batch_size

        def encoded(order: np.ndarray) -> Iterator[tuple[Tensor, np.ndarray]]:
            failures = UnreadableFiles(1)
            for number, batch in enumerate(extract(Subset(images, indices[order]), failures)):
                if failures.reasons:
                    raise failures.error("Images that could be read a moment ago no longer can")
                yield torch.as_tensor(batch.features[0], device=self.device), order[number * size : (number + 1) * size]

        if next(encoded(np.arange(1)))[0].numel() * len(rows) > MOST_CACHED_TOKEN_VALUES:
            return encoded
        cache = torch.cat([tokens.cpu() for tokens, _ in encoded(np.arange(len(rows)))])
        return lambda order: (
            (cache[part].to(self.device), part) for part in np.split(order, range(size, len(order), size))
        )
