"""The linear probe of a run, `eval` and `predict`: logistic or ridge regression on standardised features."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..features.labelled_features import FOLDS, LabelledFeatures, label_tensor
from .linear_models import LinearClassifier, LinearModel, Ridge, losses
from .probe import Probe

# As scikit-learn's C: the inverse of the L2 penalty, relative to the summed loss.
STRENGTHS = (1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0, 100.0)
RIDGE_PENALTIES = torch.logspace(-4, 4, 33)
MAX_FOR_ALL_FOLDS = 2000  # With more rows, one fold is enough to score on.
NOTABLE_RISE = 0.01  # in the held-out loss, at which the search for the penalty ends


class LinearFit(NamedTuple):
    model: LinearModel  # fitted to all rows
    held_out: LabelledFeatures  # the rows that a fold left out: all, unless they are many
    outputs: Tensor  # logits or numbers for those, each by the fold that did not see it
    strength: float | None = None

    @property
    def predictions(self) -> np.ndarray:
        return self.held_out.decided(self.outputs.numpy())


class LinearProbe(Probe):
    ignores_centering = takes_any_labels = True

    def protocol(self) -> str:
        kind = "ridge" if self.label_type == "regression" else "logistic"
        return f"{kind} regression on standardised features, the L2 penalty chosen on held-out training images"

    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        return test.decided(fit_linear(train).model.outputs(test).numpy())

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        return fit_linear(rows, FOLDS).predictions


def fit_linear(rows: LabelledFeatures, folds: int | None = None) -> LinearFit:
    """The penalty is the one with the lowest cross-validated loss, which also makes the confidences about right."""
    fold_of = rows.folds()
    held_out = fold_of[:, None] == np.unique(fold_of)[: folds or (FOLDS if len(rows) <= MAX_FOR_ALL_FOLDS else 1)]
    scored = rows.take(held_out.any(axis=1))
    if rows.label_type == "regression":
        numbers = np.zeros((len(rows), len(RIDGE_PENALTIES)))
        for own in held_out.T:
            numbers[own] = Ridge(rows.take(~own)).fit(RIDGE_PENALTIES).outputs(rows.take(own))
        numbers = numbers[held_out.any(axis=1)]
        chosen = [int(np.square(numbers - scored.labels).sum(axis=0).argmin())]
        return LinearFit(Ridge(rows).fit(RIDGE_PENALTIES[chosen]), scored, torch.from_numpy(numbers[:, chosen]))

    # A class that lies in one fold is unknown to it, and would outweigh all others.
    folds_of_class = np.bincount(np.unique(rows.strata * FOLDS + fold_of) // FOLDS)
    is_known = torch.from_numpy(folds_of_class[scored.strata] > 1)
    truth, model = label_tensor(scored.labels, torch.device("cpu"))[is_known], LinearClassifier(rows, held_out)
    best, best_loss = None, torch.inf
    for strength in STRENGTHS if is_known.any() else [1.0]:
        logits = model.fit(strength).held_out_logits()
        loss = float(losses(logits[is_known, None], truth).mean())
        if best and loss > (1 + NOTABLE_RISE) * best_loss:
            break
        if not best or loss < best_loss:
            best, best_loss = (model.weight, model.bias, logits, strength), loss
    assert best
    model.weight, model.bias, logits, strength = best
    return LinearFit(model, scored, logits, strength)
