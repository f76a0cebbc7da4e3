"""The linear probe: logistic or ridge regression on standardised features."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..features.labelled_features import FOLDS, LabelledFeatures, for_validation, stratified_folds, stratified_mask
from ..metrics import METRICS
from .linear_models import ITERATIONS, LinearClassifier, LinearModel, Ridge, lbfgs
from .probe import Probe

# As scikit-learn's C: the inverse of the L2 penalty, relative to the summed loss.
STRENGTHS = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
DEFAULT_STRENGTH = 1.0
QUICK_ITERATIONS = 100
MAX_SEARCHED_ROWS = 20_000  # The search fits several times, so on more it would be most of the work.


class LinearProbe(Probe):
    ignores_centering = takes_any_labels = True

    def protocol(self) -> str:
        if self.label_type == "regression":
            return "ridge regression on standardised features, the L2 penalty chosen by generalised cross-validation"
        fixed, chosen = f"with C = {DEFAULT_STRENGTH:g}", "the L2 penalty chosen on a fifth of the training images"
        return f"logistic regression on standardised features, by L-BFGS, {fixed if self.quick else chosen}"

    def predict(self, train: LabelledFeatures, test: LabelledFeatures) -> np.ndarray:
        if train.label_type == "regression":
            return _predict(Ridge(train).fit(), test)
        strength, iterations = (
            (DEFAULT_STRENGTH, QUICK_ITERATIONS) if self.quick else (choose_strength(train), ITERATIONS)
        )
        return _predict(LinearClassifier(train).fit(strength, iterations), test)

    def cross_predict(self, rows: LabelledFeatures) -> np.ndarray:
        is_one_problem = self.quick and rows.label_type == "multiclass"
        return _predict_all_folds(rows) if is_one_problem else super().cross_predict(rows)


def choose_strength(train: LabelledFeatures) -> float:
    """Choose the C that scores best on a fifth of `train`. The search ends when two weaker penalties do not help."""
    if len(train) > MAX_SEARCHED_ROWS:
        train = train.take(stratified_mask(train.strata, MAX_SEARCHED_ROWS / len(train)))
    held_out = for_validation(train.strata)
    if not held_out.any():
        return DEFAULT_STRENGTH
    probe, validation, scores = LinearClassifier(train.take(~held_out)), train.take(held_out), []
    for strength in STRENGTHS:
        predictions = _predict(probe.fit(strength), validation)
        scores.append(METRICS[train.label_type].score(predictions, validation.labels))
        if len(scores) > 2 and max(scores[-2:]) < max(scores):
            break
    return STRENGTHS[scores.index(max(scores))]


def _predict(model: LinearModel, rows: LabelledFeatures) -> np.ndarray:
    outputs = model.outputs(rows)
    return (outputs.argmax(1) if rows.label_type == "multiclass" else outputs).numpy()


def _predict_all_folds(rows: LabelledFeatures) -> np.ndarray:
    """Cross-validate with the default C. A run does this often, so all folds are fitted as one problem."""
    features, labels = (part.cpu() for part in next(rows.chunks(len(rows))))
    std, mean = torch.std_mean(features, dim=0, correction=0)
    features = (features - mean) * torch.where(std > 1e-6 * mean.abs(), 1 / std, 0)
    if features.shape[1] > len(features):  # The weights lie in the span of the rows, so no more axes are needed.
        features = torch.linalg.qr(features.T, mode="r").R.T
    folds = torch.from_numpy(stratified_folds(rows.labels))
    targets = labels[:, None].where(folds[:, None] != torch.arange(FOLDS), -1)  # (rows, folds); -1 is held out
    weight = torch.zeros(features.shape[1], rows.outputs * FOLDS, requires_grad=True)
    bias = torch.zeros(rows.outputs * FOLDS, requires_grad=True)
    optimizer = lbfgs([weight, bias], QUICK_ITERATIONS)

    def logits() -> Tensor:
        return (features @ weight + bias).unflatten(1, (rows.outputs, FOLDS))

    def loss_and_gradient() -> Tensor:
        optimizer.zero_grad()
        penalty = weight.square().sum() / (2 * DEFAULT_STRENGTH)
        loss = (F.cross_entropy(logits(), targets, ignore_index=-1, reduction="sum") + penalty) / len(rows)
        loss.backward()
        return loss

    optimizer.step(loss_and_gradient)
    return logits().argmax(1)[torch.arange(len(rows)), folds].numpy()
