"""What a run has ready for a method of the user's own, and what it needs of that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...data.augmentation_settings import AugmentationSettings
from ...data.draws import Draws
from ...data.loading import Sample
from ...data.settings import DataSettings
from ...data.transforms import Augmentation, Normalize
from ...errors import UsageError
from ...models.encoder import JepaEncoder
from ...models.video_encoder import JepaVideoEncoder
from ...training.objective import Objective
from ..model_settings import ModelSettings


@dataclass(frozen=True)
class Parts:
    """Built to the recipe."""

    encoder: Any  # a `JepaEncoder`, or for video a `JepaVideoEncoder`
    augment: Callable[[Sequence[Sample], Draws], Tensor]  # for a batch builder: a new random view of each sample
    normalize: nn.Module  # for `forward`: from those views to the encoder's input


def build_custom(
    make: Callable[[Parts], Objective], views: AugmentationSettings, model: ModelSettings, data: DataSettings
) -> Objective:
    encoder = (JepaVideoEncoder if data.is_video else JepaEncoder)(model.encoder_config(data))
    augment = partial(_views, Augmentation(model.image_size, views))
    objective = make(Parts(encoder, augment, Normalize(data.image_mean, data.image_std)))
    if not isinstance(objective, Objective):
        raise UsageError(f"`objective` must make an hf_jepa.Objective, and made a {type(objective).__name__}.")
    exports = objective.exports()
    if not isinstance(exports.get(""), type(encoder)) or exports[""] not in set(objective.modules()):
        raise UsageError('An objective must hold the encoder of its `Parts`, and export it or its average under "".')
    if others := [name for name, export in exports.items() if not isinstance(export, PreTrainedModel)]:
        raise UsageError(f"The export {others[0]!r} is no PreTrainedModel. Leave it out; checkpoints still hold it.")
    return objective


def _views(augment: Augmentation, samples: Sequence[Sample], draws: Draws) -> Tensor:
    return augment([sample.image for sample in samples], draws)
