"""The fixed images on which a run is measured as it goes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn import functional as F

from ..common.errors import JepaError, UsageError
from ..data.image_set import UNLABELLED, ImageSet
from ..data.reading import ImageReader
from ..data.unreadable import UnreadableFiles
from .features.eval_subset import monitor_sizes, read_views, rows_of_views, sample_items
from .features.labelled_features import Rows, for_validation, repeated_rows
from .features.pixels import pixel_features
from .health import feature_health, position_share
from .probes.knn import knn_accuracy
from .probes.linear import DEFAULT_STRENGTH, LinearProbe

Encode = Callable[[Tensor], Tensor]  # a batch of images or clips to tokens (batch, cells, width)

QUERY_SHARE = 0.2  # of the labelled training images, when there are no others to classify
UNLABELLED_IMAGES = 256
LINEAR_ITERATIONS = 100
PROBES = ("knn", "linear")


@dataclass(frozen=True)
class Measurement:
    scores: dict[str, float]
    features: Tensor  # the mean token of each of the monitor's items


class Monitor:
    """Decodes its images once, and shares them out among the processes. All must make every call."""

    def __init__(
        self, train: ImageSet, held_out: ImageSet | None, reader: ImageReader, held_out_is_test: bool = False
    ) -> None:
        self.has_labels = (
            train.labels is not None and len(np.unique(train.labels.ids[train.labels.ids != UNLABELLED])) > 1
        )
        bank_size, query_size = monitor_sizes(reader)
        self.noun = reader.settings.noun
        given = sample_items(held_out, query_size, labelled=True) if held_out and self.has_labels else []
        wanted = bank_size + (0 if given else query_size) if self.has_labels else min(UNLABELLED_IMAGES, bank_size)
        queries, query_views, self.unreadable_held_out = read_views(given, reader)
        bank, bank_views, self.unreadable = read_views(sample_items(train, wanted, self.has_labels), reader)
        self.items = bank + queries
        self.views = (bank_views, query_views)
        self.has_held_out = bool(given)
        self.queries_are_test = bool(given) and held_out_is_test
        self.queries = (
            len(queries) if given else max(1, len(bank) - bank_size, min(query_size, int(QUERY_SHARE * len(bank))))
        )
        if not self.items or (self.has_labels and not 0 < self.queries < len(self.items)):
            failures = UnreadableFiles(0, self.unreadable_held_out or self.unreadable)
            raise failures.error(f"Too few {self.noun} can be read to measure the run on")
        self.repeated_queries = 0
        if self.has_labels:
            self.labels = self._number_labels()
            pixels = rows_of_views(pixel_features, self.views, 256)
            self.repeated_queries = repeated_rows(*self._bank_and_queries(pixels))
            self.pixel_scores = _probe(*self._bank_and_queries(pixels))

    def describe(self) -> str:
        queries = f"{self.queries:,} {'held-out' if self.has_held_out else 'other training'} {self.noun}"
        return f"{queries} against {len(self.items) - self.queries:,} training {self.noun}"

    def measure(
        self,
        encode: Encode,
        batch_size: int,
        targets_of: Callable[[Tensor], Tensor | None],
        unwhitened: Callable[[Tensor], Tensor] = lambda tokens: tokens,
    ) -> Measurement:
        """`targets_of` turns tokens into what the objective predicts, if it predicts any.

        Health is that of `unwhitened` tokens, because whitening would make even collapsed features look well.
        """
        moments: list[Tensor] = []

        def mean_tokens(images: Tensor) -> Tensor:
            exported = encode(images).float()
            tokens = unwhitened(exported)
            if (targets := targets_of(tokens)) is not None:
                sums = torch.stack([targets.sum(0), targets.square().sum(0)]).cpu().double()
                moments[:] = [sum(moments, sums)]
            return torch.cat([exported.mean(1), F.layer_norm(tokens, tokens.shape[-1:]).mean(1)], dim=1)

        features, normalised = rows_of_views(mean_tokens, self.views, batch_size).chunk(2, dim=1)
        if not features.isfinite().all():
            raise JepaError("Training diverged: the encoder's features are not finite. Try a lower --learning_rate.")
        scores = self._probe_scores(features) if self.has_labels else {}
        scores |= feature_health(normalised)
        if sums := gather_object([moment.numpy() for moment in moments]):
            scores["position_share"] = position_share(*torch.from_numpy(sum(sums) / len(self.items)))
        return Measurement(scores, features)

    def of_queries(self, function: Callable[[Tensor], Tensor], batch_size: int) -> Tensor:
        """The rows that `function` gives for the queries, or without labels for all items."""
        if self.has_held_out:
            return rows_of_views(function, self.views[1:], batch_size)
        return rows_of_views(function, self.views, batch_size)[-self.queries if self.has_labels else 0 :]

    def _probe_scores(self, features: Tensor) -> dict[str, float]:
        bank, queries = self._bank_and_queries(features)
        scores = for_choosing = _probe(bank, queries)
        # Choosing the best step by a test split would spoil that split's score.
        if self.queries_are_test:
            held_out = for_validation(bank.labels)
            for_choosing = _probe(bank.take(~held_out), bank.take(held_out) if held_out.any() else bank)
        baselines = {f"{name}_pixels": score for name, score in self.pixel_scores.items()}
        return scores | baselines | {"selection_score": sum(for_choosing.values()) / len(for_choosing)}

    def _bank_and_queries(self, features: Tensor) -> tuple[Rows, Rows]:
        rows = Rows.of(features.numpy(), self.labels, PartialState().device)
        is_query = np.arange(len(rows)) >= len(rows) - self.queries
        return rows.take(~is_query), rows.take(is_query)

    def _number_labels(self) -> np.ndarray:
        """By name, because two sources may number their classes differently."""
        bank = self.items[: -self.queries]
        number = {name: index for index, name in enumerate(dict.fromkeys(item.label for item in bank))}
        labels = np.array([number.get(item.label, -1) for item in self.items])
        if self.has_held_out and (labels[-self.queries :] < 0).all():
            raise UsageError(
                f"The evaluation images share no class with the training images: they have {self.items[-1].label!r} "
                f"and so on, in place of {bank[0].label!r} and so on."
            )
        return labels


def _probe(bank: Rows, queries: Rows) -> dict[str, float]:
    linear = LinearProbe(bank).fit(DEFAULT_STRENGTH, LINEAR_ITERATIONS)
    return {"knn": knn_accuracy(bank, queries), "linear": linear.accuracy(queries)}
