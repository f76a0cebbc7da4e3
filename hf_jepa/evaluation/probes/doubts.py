"""Finding labels that may be wrong: those that a probe, which never saw them, finds least likely."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..features.labelled_features import FOLDS, LabelledFeatures
from .linear import fit_linear


class Doubts(NamedTuple):
    """For each labelled sample, the most doubtful first."""

    rows: np.ndarray  # among all features
    outputs: Tensor  # (samples, outputs): the logits or numbers of a fit that saw none of the sample's group
    doubts: np.ndarray


def doubted_labels(train: LabelledFeatures, test: LabelledFeatures | None) -> Doubts:
    """Cross-validate the linear probe on `train`, and apply it to any `test`.

    A class's doubt is the chance that it is wrong, and that of tags the highest chance that one is. A number's is its
    error, in standard deviations of the training labels.
    """
    fit = fit_linear(train, FOLDS)
    rows, outputs = fit.held_out.chosen, fit.outputs
    if test is not None:
        rows, outputs = np.concatenate([rows, test.chosen]), torch.cat([outputs, fit.model.outputs(test)])
    labels = train.all_labels[rows]
    if train.label_type == "regression":
        doubts = np.abs(outputs.numpy() - labels)[:, 0] / (train.labels.std() or 1)
    elif train.label_type == "multilabel":
        doubts = np.abs(outputs.sigmoid().numpy() - labels).max(axis=1)
    else:
        chances = outputs.double().softmax(dim=1).numpy()[np.arange(len(labels)), labels]
        doubts = np.where(labels < 0, 1.0, 1 - chances)  # A class that the training samples lack has no chance.
    order = np.argsort(-doubts, kind="stable")
    return Doubts(rows[order], outputs[order], doubts[order])
