"""The architectures that a run can build. Importing this file imports no torch, so that settings may use it."""

from typing import TYPE_CHECKING

from .settings import ModelSettings

if TYPE_CHECKING:
    from .backbone import TrainableBackbone


def backbone_class(model: ModelSettings) -> "type[TrainableBackbone]":
    """The family of encoders that `model.architecture` names."""
    from .stock.convnets import ConvNext, ResNet
    from .stock.timm_backbone import Timm
    from .vit.backbone import Vit
    from .vit.stock_formats import PARTS

    classes: dict[str, type[TrainableBackbone]] = {
        **dict.fromkeys(PARTS, Vit),
        "resnet": ResNet,
        "convnext": ConvNext,
        "timm": Timm,
    }
    return classes[model.architecture.partition("/")[0]]
