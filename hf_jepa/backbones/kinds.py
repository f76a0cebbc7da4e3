"""The registries of models: the architectures that a run can build, and the kinds of saved model."""

from typing import Any

from ..hub.files import DUAL_FILES, GENERATIVE_CODE, MODEL_CODE
from ..models.layouts import DINOV2, VJEPA2_ENCODER
from .backbone import Backbone, MaskedAutoencoder, TrainableBackbone
from .composites import ClipKind, DualKind, PriorKind, SlotsKind
from .model_kind import ModelKind
from .vit.backbone import VideoVit, Vit
from .vit.kinds import VideoVitKind, VitKind

ARCHITECTURES: dict[str, type[TrainableBackbone]] = {"jepa": Vit, "vit": Vit, "dinov2": Vit, "clip": Vit}
"""The backbone class for each value of `model.architecture`."""

_VITS = (
    VitKind("IJepaModel", "IJepaForImageClassification", model_type="ijepa", prefix="ijepa."),
    VitKind("ViTModel", "ViTForImageClassification", model_type="vit", prefix="vit.", has_class_token=True),
    VitKind(
        "Dinov2Model",
        "Dinov2ForImageClassification",
        model_type="dinov2",
        prefix="dinov2.",
        layout=DINOV2,
        has_class_token=True,
    ),
    VitKind("JepaEncoder", "JepaForImageClassification", Vit, MODEL_CODE, model_type="jepa_encoder", prefix="ijepa."),
    VideoVitKind(
        "VJEPA2Model", "VJEPA2ForVideoClassification", model_type="vjepa2", prefix="vjepa2.", layout=VJEPA2_ENCODER
    ),
    VideoVitKind(
        "JepaVideoEncoder",
        "JepaForVideoClassification",
        VideoVit,
        MODEL_CODE,
        model_type="jepa_video_encoder",
        prefix="vjepa2.",
        layout=VJEPA2_ENCODER,
    ),
)
KINDS: dict[str, ModelKind] = {
    **{kind.model_type: kind for kind in _VITS},
    "vit_mae": ModelKind(backbone=MaskedAutoencoder),
    "clip": ClipKind("CLIPModel"),
    "jepa_dual_encoder": DualKind("JepaDualEncoder", files=(*MODEL_CODE, *DUAL_FILES)),
    "jepa_slot_tokenizer": SlotsKind("JepaSlotTokenizer", files=(*MODEL_CODE, *GENERATIVE_CODE)),
    "jepa_slot_prior": PriorKind("JepaSlotPrior", files=(*MODEL_CODE, *GENERATIVE_CODE)),
}
"""The kind for each `model_type` in a config. Any other type is treated as a stock vision encoder, used frozen."""


def kind_of(model_type: object) -> ModelKind:
    return KINDS.get(str(model_type), ModelKind())


def exported_kind(model: Any) -> ModelKind:
    """Return the `ModelKind` under which a trained model is saved."""
    return kind_of(kind_of(model.config.model_type).exported_type(model.config))


def backbone_of(encoder: Any, is_resized: bool = False) -> Backbone:
    return kind_of(encoder.config.model_type).backbone(encoder, is_resized)


def trained_backbone(model: Any) -> TrainableBackbone:
    """The backbone of a run's encoder, or of the encoder inside its classifier or other model."""
    backbone = backbone_of(model.base_model)
    assert isinstance(backbone, TrainableBackbone)
    return backbone
