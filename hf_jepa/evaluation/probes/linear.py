"""The linear probe: logistic regression on standardised features."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..features.labelled_features import FOLDS, LabelledFeatures, for_validation, stratified_folds, stratified_mask
from .probe import Probe

# As scikit-learn's C: the inverse of the L2 penalty, relative to the summed loss.
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
DEFAULT_STRENGTH = 1.0
ITERATIONS, QUICK_ITERATIONS = 200, 100
MAX_SEARCHED_ROWS = 20_000  # The search fits several times, so on more it would be most of the work.
MAX_CACHED_VALUES = 250_000_000


class LinearProbe(Probe):
    ignores_centering = True

    def protocol(self) -> str:
        fixed, chosen = f"with C = {DEFAULT_STRENGTH:g}", "the L2 penalty chosen on a fifth of the training images"
        return f"logistic regression on standardised features, by L-BFGS, {fixed if self.quick else chosen}"

    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        strength, iterations = (
            (DEFAULT_STRENGTH, QUICK_ITERATIONS) if self.quick else (choose_strength(train), ITERATIONS)
        )
        return LinearClassifier(train).fit(strength, iterations).predict(test).numpy()

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        return _predict_all_folds(rows) if self.quick else super().cross_predict(rows)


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
        optimizer = _lbfgs([self.weight, self.bias], iterations)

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
    def predict(self, rows: LabelledFeatures) -> Tensor:
        logits = (features @ self.weight + self.bias for features, _ in self._standardised(rows))
        return torch.cat([each.argmax(1).cpu() for each in logits])

    def accuracy(self, rows: LabelledFeatures) -> float:
        return rows.accuracy(self.predict(rows))

    def _standardised(self, rows: LabelledFeatures) -> Iterable[tuple[Tensor, Tensor]]:
        return (((features - self.mean) * self.scale, labels) for features, labels in rows.chunks())


def choose_strength(train: LabelledFeatures) -> float:
    """Choose the C that scores best on a fifth of `train`. The search ends when two weaker penalties do not help."""
    if len(train) > MAX_SEARCHED_ROWS:
        train = train.take(stratified_mask(train.labels, MAX_SEARCHED_ROWS / len(train)))
    held_out = for_validation(train.labels)
    if not held_out.any():
        return DEFAULT_STRENGTH
    probe, scores = LinearClassifier(train.take(~held_out)), []
    for strength in STRENGTHS:
        scores.append(probe.fit(strength).accuracy(train.take(held_out)))
        if len(scores) > 2 and max(scores[-2:]) < max(scores):
            break
    return STRENGTHS[scores.index(max(scores))]


def _predict_all_folds(rows: LabelledFeatures) -> np.ndarray:
    """Cross-validate with the default C. A run does this often, so all folds are fitted as one problem."""
    features, labels = (part.cpu() for part in next(rows.chunks(len(rows))))
    std, mean = torch.std_mean(features, dim=0, correction=0)
    features = (features - mean) * torch.where(std > 1e-6 * mean.abs(), 1 / std, 0)
    if features.shape[1] > len(features):  # The weights lie in the span of the rows, so no more axes are needed.
        features = torch.linalg.qr(features.T, mode="r").R.T
    folds = torch.from_numpy(stratified_folds(rows.labels))
    targets = labels[:, None].where(folds[:, None] != torch.arange(FOLDS), -1)  # (rows, folds); -1 is held out
    weight = torch.zeros(features.shape[1], rows.classes * FOLDS, requires_grad=True)
    bias = torch.zeros(rows.classes * FOLDS, requires_grad=True)
    optimizer = _lbfgs([weight, bias], QUICK_ITERATIONS)

    def logits() -> Tensor:
        return (features @ weight + bias).unflatten(1, (rows.classes, FOLDS))

    def loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        penalty = weight.square().sum() / (2 * DEFAULT_STRENGTH)
        loss = (F.cross_entropy(logits(), targets, ignore_index=-1, reduction="sum") + penalty) / len(rows)
        loss.backward()
        return loss

    optimizer.step(loss_and_gradient)
    return logits().argmax(1)[torch.arange(len(rows)), folds].numpy()


def _lbfgs(parameters: list[Tensor], iterations: int) -> torch.optim.LBFGS:
    return torch.optim.LBFGS(
        parameters,
        max_iter=iterations,
        history_size=10,
        line_search_fn="strong_wolfe",
        tolerance_grad=1e-5,
        tolerance_change=1e-7,
    )
