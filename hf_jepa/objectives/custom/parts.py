"""The parts that a run passes to a user-defined objective, and the checks on that objective."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...backbones.architectures import backbone_class
from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...data.augmentation_settings import AugmentationSettings
from ...data.loading import Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...training.objective import Objective


@dataclass(frozen=True)
class Parts:
    """Holds what `train` builds for a custom objective: the encoder, augmentation, normalisation and class names."""

    encoder: Any  # a `JepaEncoder`, for video a `JepaVideoEncoder`, or the model that `model.architecture` names
    augment: Callable[[Sequence[Sample], Draws], Tensor]  # for a batch builder: a new random view of each sample
    normalize: nn.Module  # for `forward`: from those views to the encoder's input
    classes: list[str]  # the names of the labels; none unless the method `needs_labels`


def parts_for(views: AugmentationSettings, classes: list[str], model: ModelSettings, data: DataSettings) -> Parts:
    encoder = backbone_class(model).build(model, data).model
    augment = partial(_views, Augmentation(model.image_size, views))
    return Parts(encoder, augment, Normalize(data.image_mean, data.image_std), classes)


def build_custom(make: Callable[[Parts], Objective], parts: Parts) -> Objective:
    objective = make(parts)
    exports = objective.exports()
    if not isinstance(exports.get(""), type(parts.encoder)) or exports[""] not in set(objective.modules()):
        raise UsageError('An objective must hold the encoder of its `Parts`, and export it or its average under "".')
    if others := sorted(exports.keys() - {""}):
        raise UsageError(f"Only an encoder is exported. Leave {others[0]!r} out; checkpoints still hold it.")
    averaged = {weight for _, average in objective.ema_pairs() for weight in average.parameters()}
    if not any(weight.requires_grad or weight in averaged for weight in exports[""].parameters()):
        raise UsageError("The exported encoder is frozen and would never change. List an average in `ema_pairs`.")
    return objective


def _views(augment: Augmentation, samples: Sequence[Sample], draws: Draws) -> Tensor:
    return augment([sample.image for sample in samples], draws)
