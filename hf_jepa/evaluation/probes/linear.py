"""The linear probe: logistic regression on standardised features."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..features.labelled_features import LabelledFeatures, for_validation
from .probe import Probe

# As scikit-learn's C: the inverse of the L2 penalty, relative to the summed loss.
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
DEFAULT_STRENGTH = 1.0
ITERATIONS, QUICK_ITERATIONS = 200, 100
MAX_CACHED_VALUES = 250_000_000


class LinearProbe(Probe):
    def protocol(self) -> str:
        fixed, chosen = f"with C = {DEFAULT_STRENGTH:g}", "the L2 penalty chosen on a fifth of the training images"
        return f"logistic regression on standardised features, by L-BFGS, {fixed if self.quick else chosen}"

    def accuracy(self, train: LabelledFeatures, test: LabelledFeatures) -> float:
        strength, iterations = (
            (DEFAULT_STRENGTH, QUICK_ITERATIONS) if self.quick else (choose_strength(train), ITERATIONS)
        )
        return LinearClassifier(train).fit(strength, iterations).accuracy(test)


class LinearClassifier:
    """Logistic regression that reads its features in chunks, and keeps them in memory only if they fit."""

    def __init__(self, rows: LabelledFeatures) -> None:
        self.rows = rows
        sums = [x.cpu().double().sum(0) for x, _ in rows.chunks()]  # An Apple GPU has no float64.
        self.mean = torch.stack(sums).sum(0).div(len(rows)).float().to(rows.device)
        std = torch.stack([(x - self.mean).square().sum(0) for x, _ in rows.chunks()]).sum(0).div(len(rows)).sqrt()
        # A constant column holds only rounding error, which must not be blown up.
        self.scale = torch.where(std > 1e-6 * self.mean.abs(), 1 / std, 0)
        fits = len(rows) * len(self.mean) <= MAX_CACHED_VALUES
        self.cached = list(self._standardised(rows)) if fits else None
        self.weight = self.mean.new_zeros(len(self.mean), rows.classes, requires_grad=True)
        self.bias = self.mean.new_zeros(rows.classes, requires_grad=True)

    def fit(self, strength: float, iterations: int = ITERATIONS) -> "LinearClassifier":
        """Fit the weights, starting from those of the last fit."""
        optimizer = torch.optim.LBFGS(
            [self.weight, self.bias],
            max_iter=iterations,
            history_size=10,
            tolerance_grad=1e-5,
            tolerance_change=1e-7,
            line_search_fn="strong_wolfe",
        )

        def loss_and_gradient() -> Tensor:
            optimizer.zero_grad()
            total = self.weight.square().sum() / (2 * strength * len(self.rows))
            total.backward()
            for features, labels in self.cached or self._standardised(self.rows):
                loss = F.cross_entropy(features @ self.weight + self.bias, labels, reduction="sum") / len(self.rows)
                loss.backward()
                total = total.detach() + loss.detach()
            return total

        optimizer.step(loss_and_gradient)
        return self

    @torch.no_grad()
    def accuracy(self, rows: LabelledFeatures) -> float:
        predictions = [(features @ self.weight + self.bias).argmax(1).cpu() for features, _ in self._standardised(rows)]
        return rows.accuracy(torch.cat(predictions))

    def _standardised(self, rows: LabelledFeatures) -> Iterable[tuple[Tensor, Tensor]]:
        return (((features - self.mean) * self.scale, labels) for features, labels in rows.chunks())


def choose_strength(train: LabelledFeatures) -> float:
    """Choose the C that scores best on a fifth of `train`. The search ends when two weaker penalties do not help."""
    held_out = for_validation(train.labels)
    if not held_out.any():
        return DEFAULT_STRENGTH
    probe, scores = LinearClassifier(train.take(~held_out)), []
    for strength in STRENGTHS:
        scores.append(probe.fit(strength).accuracy(train.take(held_out)))
        if len(scores) > 2 and max(scores[-2:]) < max(scores):
            break
    return STRENGTHS[scores.index(max(scores))]
