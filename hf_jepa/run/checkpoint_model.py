"""The model in a run's checkpoint, rebuilt without the run's data."""

from typing import Any

import torch
from torch import Tensor

from ..backbones.architectures import backbone_class
from ..common.errors import UsageError
from ..common.machine import Machine
from ..data.resizing import Resizing
from ..data.survey import Survey
from ..hub.usage import Readout
from ..objectives.custom import CustomSettings
from ..objectives.facts import RunFacts
from ..pretrained.export import Export
from ..pretrained.kinds import trained_backbone
from ..pretrained.text_tower import TextTower
from ..recipe.schema import Recipe
from ..training.checkpoints.files import Checkpoint
from ..training.checkpoints.tensors import restore_weights
from .record import RunRecord


def export_of(checkpoint: Checkpoint, record: RunRecord, recipe: Recipe) -> Export:
    """The networks that the run would export. Where they need its labels, teacher or code, only its encoder."""
    settings, model, data = recipe.objective, recipe.model, recipe.data
    if not settings.trains_encoder:
        raise UsageError(f"A {settings.name} run trains no encoder, so its checkpoint is only for resuming.")
    data.resize_like(Resizing(*record.resizing))
    inputs = settings.inputs(model)
    if inputs.teacher or isinstance(settings, CustomSettings) or settings.needs_labels:
        models = {"": _encoder_in(checkpoint.weights, backbone_class(model).build(model, data).model)}
        pooling = model.own_pooling if inputs.teacher else "mean"
    else:
        machine, survey = (
            Machine.detect(torch.device("cpu"), 1),
            Survey(record.images, 0, data.image_mean, data.image_std),
        )
        text_model = TextTower(record.files) if inputs.text_model else None
        method = recipe.build(RunFacts(machine, survey, files=record.files, text_model=text_model))
        restore_weights(method.objective, checkpoint.weights)
        models, pooling = method.objective.exports(), method.pooling
    backbone = trained_backbone(models[""])
    return Export(models, Readout(model.image_size, pooling, backbone.leading_tokens, backbone.patch_axes), data)


def _encoder_in(weights: dict[str, Tensor], encoder: Any) -> Any:
    """Load `encoder` from the network among `weights` that has all its tensors, whatever the objective calls it."""
    names = list(encoder.state_dict())
    for prefix in (key.removesuffix(names[0]) for key in sorted(weights) if key.endswith(names[0])):
        if all(prefix + name in weights for name in names):
            encoder.load_state_dict({name: weights[prefix + name] for name in names})
            return encoder
    raise UsageError("The checkpoint holds no encoder that fits its settings.")
