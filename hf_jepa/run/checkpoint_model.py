"""The model in a run's checkpoint, rebuilt without the run's data."""

from typing import Any

from torch import Tensor

from ..backbones.architectures import backbone_class
from ..common.errors import UsageError
from ..data.resizing import Resizing
from ..hub.usage import Readout
from ..objectives.custom import CustomSettings
from ..pretrained.export import Export
from ..pretrained.kinds import trained_backbone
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
    has_teacher = "teacher" in type(settings).model_fields
    if has_teacher or isinstance(settings, CustomSettings) or settings.needs_labels:
        models = {"": _encoder_in(checkpoint.weights, backbone_class(model).build(model, data).model)}
    else:
        settings.restore_files(record.files)
        objective = settings.build(model, data)
        restore_weights(objective, checkpoint.weights)
        models = objective.exports()
    pooling = model.own_pooling if has_teacher else settings.feature_pooling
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
