"""`hf-jepa eval`: probes on an encoder's features, beside the same probes on two baselines."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor

from ..data.holdout import held_out_rows
from ..data.image_set import ImageSet, Subset
from ..data.opening import find_split
from ..data.settings import DataSettings
from ..data.sources.source import Split
from ..data.transforms import evaluation_view
from ..data.unreadable import UnreadableFiles
from ..errors import UsageError
from ..evaluation import attentive, knn, linear
from ..evaluation.encoders import Encoder
from ..evaluation.extraction import Extractor
from ..evaluation.feature_files import ArrayFile
from ..evaluation.pixels import pixel_features, pixel_tokens, view_side
from ..evaluation.results import SUBJECTS, score_table, scores_with_intervals
from ..evaluation.rows import Rows, of_each_class
from ..training.processes import on_main_process
from ..training.reporting import say
from .choices import DEFAULT_PROBES, POOLINGS, PROBES
from .shared import Place, data_settings, name_unreadable, open_source, start

MOST_CACHED_TOKEN_VALUES = 500_000_000


def evaluate(
    model: Place,
    train: Any,
    test: Any = None,
    *,
    probes: Sequence[str] = DEFAULT_PROBES,
    shots: Sequence[str | int] = (),
    pooling: str = "mean",
    image_size: int | None = None,
    batch_size: int = 64,
    num_workers: int | None = None,
    **data_options: Any,
) -> dict[str, Any]:
    """Accuracies as fractions: each probe's, `baselines.{untrained,pixels}`, `intervals`, `protocols` and `low_shot`.

    With no `test`, it is the test or validation split of `train`. `shots` are like "1%", or 5 for five per class.
    """
    if not probes or not set(probes) <= set(PROBES):
        raise UsageError(f"probes must be a list of some of {', '.join(PROBES)}, not {probes!r}.")
    if pooling not in set(POOLINGS) - {"dense"}:
        raise UsageError(f"pooling must be mean, last4 or cls, not {pooling!r}.")
    amounts = {str(shot): _amount(str(shot)) for shot in shots}
    settings = data_settings(data_options)
    device, workers = start(batch_size, num_workers)
    splits = _train_and_test(train, test, settings)
    if "attentive" in probes and not all(isinstance(split, ImageSet) for split in splits):
        raise UsageError("The attentive probe reads images out of order, so it cannot take a stream.")

    encoder = Encoder.load(os.fspath(model), settings, image_size, device)
    untrained = encoder.untrained()
    shrink = partial(evaluation_view, size=view_side(_first_images(splits[0]), encoder.prepare.reader))

    def all_features(inputs: list[Tensor]) -> list[Tensor]:
        return [encoder(inputs[0], pooling), untrained(inputs[0], pooling), pixel_features(inputs[1])]

    extract = Extractor(encoder.prepare.reader, [encoder.prepare, shrink], all_features, batch_size, workers)
    tokenizers: list[Callable[[list[Tensor]], Tensor]] = [
        lambda inputs: encoder(inputs[0], "dense").flatten(1, 2),
        lambda inputs: untrained(inputs[0], "dense").flatten(1, 2),
        lambda inputs: pixel_tokens(inputs[1]),
    ]
    with tempfile.TemporaryDirectory(prefix="hf-jepa-") as scratch:
        fitted, scored = [
            _store(split, name, extract, settings, Path(scratch))
            for split, name in zip(splits, ("train", "test"), strict=True)
        ]
        return on_main_process(
            lambda: _Probing(fitted, scored, extract, tokenizers, device).results(probes, amounts, pooling)
        )


def report_scores(results: dict[str, Any], path: Path | None) -> None:
    for name, scores in {"all": results, **results.get("low_shot", {})}.items():
        share = "" if name == "all" else f" ({name} of each class)"
        say(f"\n{results['test_images']:,} test images; fitted to {scores['train_images']:,}{share}; 95% intervals")
        say(score_table(scores))
    say("\n" + "\n".join(f"{probe}: {protocol}" for probe, protocol in results["protocols"].items()))
    if path and PartialState().is_main_process:
        path.write_text(json.dumps(results, indent=2) + "\n")


def _amount(shot: str) -> float:
    """Rows of each class, or below 1 a share of them."""
    if re.fullmatch(r"[1-9]\d*", shot):
        return int(shot)
    if re.fullmatch(r"\d{1,2}(\.\d+)?%", shot) and float(shot[:-1]) > 0:
        return float(shot[:-1]) / 100
    raise UsageError(f"shots: give a share such as 10%, or a number for each class such as 5, not {shot!r}.")


def _train_and_test(train: Any, test: Any, settings: DataSettings) -> tuple[Split, Split]:
    source = open_source(train, settings)
    fitted = find_split(source, settings.split or "train")
    wanted = [settings.eval_split] if settings.eval_split else ["test", "validation"]
    if settings.holdout:
        if test is not None or not isinstance(fitted, ImageSet):
            raise UsageError("data.holdout cannot go with a stream or with --test.")
        held_out = held_out_rows(fitted, settings)
        scored: Split = Subset(fitted, np.flatnonzero(held_out))
        fitted = Subset(fitted, np.flatnonzero(~held_out))
    elif test is None:
        scored = find_split(source, *wanted, advice="Give --test, or --data.holdout 0.2.")
    else:
        scored = find_split(open_source(test, settings), *wanted, *([] if settings.eval_split else ["train"]))
    train_names, test_names = (_class_names(split, role) for split, role in ((fitted, "training"), (scored, "test")))
    if len(train_names) < 2 and isinstance(fitted, ImageSet):
        raise UsageError("The training images are all of one class, so there is nothing to tell apart.")
    if not train_names & test_names and isinstance(fitted, ImageSet):
        raise UsageError(f"The test images share no class with the training images: {min(test_names)!r} is not one.")
    return fitted, scored


def _first_images(split: Split) -> ImageSet:
    return split if isinstance(split, ImageSet) else split.head(64)


def _class_names(split: Split, role: str) -> set[str]:
    labels = _first_images(split).labels
    names = {labels.names[label] for label in np.unique(labels.ids) if label >= 0} if labels else set()
    if not names:
        raise UsageError(f"The {role} images have no labels. Put them in class folders, or pass --data.label_column.")
    return names


@dataclass(frozen=True)
class _Stored:
    """The labelled, readable images of a split, and on the main process their features, for each of `SUBJECTS`."""

    split: Split
    ids: list[str | int]
    labels: list[str]
    features: list[np.ndarray]


def _store(split: Split, name: str, extract: Extractor, settings: DataSettings, scratch: Path) -> _Stored:
    """On disk, so that their number is not bounded by memory."""
    files = (
        [ArrayFile(scratch / f"{name}-{subject}.npy") for subject in SUBJECTS] if PartialState().is_main_process else []
    )
    ids: list[str | int] = []
    labels: list[str] = []
    unreadable, unlabelled = UnreadableFiles(settings.max_unreadable), 0
    for batch in extract(split, unreadable, name):
        kept = [row for row, label in enumerate(batch.labels) if label is not None]
        unlabelled += len(batch.labels) - len(kept)
        ids += [batch.ids[row] for row in kept]
        labels += [str(batch.labels[row]) for row in kept]
        for file, features in zip(files, batch.features, strict=False):
            file.append(features[kept])
    if not ids:
        raise unreadable.error(f"None of the {name} images can be read")
    name_unreadable(unreadable)
    if unlabelled:
        say(f"Left out {unlabelled:,} {name} images that have no label.")
    return _Stored(split, ids, labels, [np.load(file.finish(), mmap_mode="r") for file in files])


class _Probing:
    def __init__(
        self,
        train: _Stored,
        test: _Stored,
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

    def results(self, probes: Sequence[str], amounts: dict[str, float], pooling: str) -> dict[str, Any]:
        results = self._scores(probes, np.arange(len(self.train_labels)))
        protocols = {
            "knn": f"{knn.PROTOCOL}; pooling: {pooling}",
            "linear": f"{linear.PROTOCOL}, the L2 penalty chosen on a fifth of the training images; pooling: {pooling}",
            "attentive": attentive.PROTOCOL,
        }
        results |= {"test_images": len(self.test_labels), "protocols": {probe: protocols[probe] for probe in probes}}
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

    def _tokens(self, stored: _Stored, rows: np.ndarray, subject: int) -> attentive.Tokens:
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
