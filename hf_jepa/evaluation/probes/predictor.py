"""The linear model that `hf-jepa predict` fits to a few labels, and the score to expect of it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..features.labelled_features import FOLDS, LabelledFeatures, label_tensor, stratified_folds
from ..metrics import METRICS, interval_of, reported
from .linear import STRENGTHS
from .linear_models import LinearClassifier, LinearModel, Ridge, summed_loss

MAX_FOR_ALL_FOLDS = 5000  # With more rows, one fold is enough to score on.


class Predictor(NamedTuple):
    layer: nn.Linear
    expected: dict[str, Any]  # its cross-validated scores

    @classmethod
    def fit(cls, rows: LabelledFeatures) -> "Predictor":
        """The penalty is the one with the lowest cross-validated loss, which also makes the confidences about right."""
        folds = stratified_folds(rows.strata)
        scored = np.unique(folds)[: FOLDS if len(rows) <= MAX_FOR_ALL_FOLDS else 1]
        parts = [(rows.take(folds != fold), rows.take(folds == fold)) for fold in scored]
        labels = np.concatenate([test.labels for _, test in parts])
        model: LinearModel
        if rows.label_type == "regression":
            model, outputs = Ridge(rows).fit(), torch.cat([Ridge(train).fit().outputs(test) for train, test in parts])
        else:
            by_strength = torch.cat([_at_each_strength(train, test) for train, test in parts], dim=1)
            # A class with one sample is unknown to its fold, and would outweigh all others.
            is_known = torch.from_numpy(
                np.bincount(rows.strata)[np.concatenate([test.strata for _, test in parts])] > 1
            )
            truth = label_tensor(labels, by_strength.device)[is_known]
            best = int(torch.stack([summed_loss(logits[is_known], truth) for logits in by_strength]).argmin())
            model, outputs = LinearClassifier(rows).fit(STRENGTHS[best]), by_strength[best]
        metric, predictions = METRICS[rows.label_type], outputs.argmax(1) if labels.ndim == 1 else outputs
        scores = metric.scores(metric.name, predictions.numpy(), labels)
        facts = {"interval": interval_of(scores, metric.name, len(labels)), "chance": metric.chance(labels)}
        return cls(
            model.as_layer(),
            {"metric": metric.name, **reported(scores, [metric.name]), **facts, "train_images": len(rows)},
        )


def _at_each_strength(train: LabelledFeatures, test: LabelledFeatures) -> Tensor:
    """Return the logits (strengths, rows of `test`, outputs)."""
    model = LinearClassifier(train)
    return torch.stack([model.fit(strength).outputs(test) for strength in STRENGTHS])
