"""The last layer of a classifier, and what its config says about its outputs."""

import copy
from typing import Any

import torch
from torch import nn

from ..data.settings import LabelType
from ..data.targets import PROBLEM_TYPES, Targets
from ..hub.files import LABEL_TYPE_KEY, RUN_ID_KEY
from .kinds import trained_backbone


def head_config(targets: Targets) -> dict[str, Any]:
    """The values in the config of a classifier that predicts `targets`."""
    names = dict(enumerate(targets.names))
    values: dict[str, Any] = {"id2label": names, "label2id": {name: number for number, name in names.items()}}
    if targets.label_type == "multiclass":
        return values
    return values | {"problem_type": PROBLEM_TYPES[targets.label_type], LABEL_TYPE_KEY: targets.label_type}


def targets_of(config: Any) -> Targets:
    """What a saved classifier predicts."""
    names = [str(name) for _, name in sorted(config.id2label.items())]
    by_problem: dict[str | None, LabelType] = {problem: label_type for label_type, problem in PROBLEM_TYPES.items()}
    label_type = by_problem.get(config.problem_type, "multilabel" if len(names) == 1 else "multiclass")
    if hasattr(config, RUN_ID_KEY):  # Its `problem_type` is multi-label also where a sigmoid chooses one class.
        label_type = getattr(config, LABEL_TYPE_KEY, "multiclass")
    return Targets(label_type, names)


def last_layers(classifier: Any) -> list[nn.Linear]:
    """The layers that give the logits. A few of timm's models have two, and take their mean."""
    last = trained_backbone(classifier).last_layer(classifier)
    return [layer for layer in last.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]  # type: ignore[misc]


@torch.no_grad()
def with_scaled_outputs(classifier: Any, scale: float, offset: float) -> Any:
    """Copy a classifier, so that its outputs are multiplied by `scale`, and then `offset` is added."""
    twin = copy.deepcopy(classifier)
    for layer in last_layers(twin):
        layer.weight.mul_(scale)
        layer.bias.mul_(scale).add_(offset)
    return twin
