"""From a linear model's outputs to labels, and from labels to the cells of a table."""

from typing import Any

import numpy as np
from torch import Tensor

from ..common.errors import UsageError
from ..data.outlines import NO_OBJECTS
from ..data.targets import Targets

TAG_SEPARATOR = ";"


def decide(outputs: Tensor, targets: Targets) -> tuple[list[Any], list[float]]:
    """Turn logits or numbers (samples, outputs) into labels and their confidences."""
    if not outputs.isfinite().all():
        raise UsageError("The model's outputs are not finite. Its weights are damaged, or an image has huge values.")
    if targets.label_type == "regression":
        return outputs.squeeze(1).tolist(), []
    if targets.label_type == "multilabel":
        tags = [[targets.names[number] for number in row.nonzero()[:, 0]] for row in outputs > 0]
        return tags, outputs.abs().sigmoid().prod(dim=1).tolist()
    confidences, numbers = outputs.softmax(dim=1).max(dim=1)
    return [targets.names[number] for number in numbers], confidences.tolist()


def label_cell(label: Any) -> str:
    """Write a class, a list of tags, or one or more numbers."""
    if isinstance(label, str):
        return label
    if isinstance(label, list) and all(isinstance(tag, str) for tag in label):
        return TAG_SEPARATOR.join(label) or NO_OBJECTS
    return TAG_SEPARATOR.join(f"{number:.7g}" for number in np.atleast_1d(label))
