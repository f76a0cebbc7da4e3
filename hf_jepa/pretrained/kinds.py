"""The kinds of saved model, by their `model_type`."""

from collections.abc import Mapping
from typing import Any

from ..backbones.backbone import Backbone, MaskedAutoencoder, TrainableBackbone, VisionTower
from ..backbones.stock.convnets import ConvNext, ResNet
from ..backbones.stock.timm_backbone import Timm
from ..backbones.vit.backbone import VideoVit, Vit
from ..hub.files import CLIP_CLASSIFIER_CODE, DUAL_FILES, GENERATIVE_CODE, MODEL_CODE
from ..models import layouts
from ..models.layouts import VJEPA2_ENCODER
from .composites import VISION_TOWER, ClipClassifierKind, ClipKind, DualKind, PriorKind, SlotsKind, TwoTowerKind
from .model_kind import PARENT_EXTRAS, ModelKind
from .stock_kinds import ConvNetKind, TimmKind
from .vit_kinds import VideoVitKind, VitKind

TIMM_TYPE = "timm_wrapper"
_DINOV2: dict[str, Any] = {"takes_any_size": True, "layout": layouts.DINOV2, "gated_layout": layouts.GATED_DINOV2}
_TOWER: dict[str, Any] = {"backbone": VisionTower, "layout": layouts.CLIP, "prefix": VISION_TOWER}
_CLIP_VISION = VitKind("CLIPVisionModel", model_type="clip_vision_model", **_TOWER)
_SIGLIP_VISION = VitKind("SiglipVisionModel", model_type="siglip_vision_model", **_TOWER)
_OWN_IMAGE = VitKind(
    "JepaEncoder",
    "JepaForImageClassification",
    Vit,
    MODEL_CODE,
    model_type="jepa_encoder",
    prefix="ijepa.",
    loads_as_ours=True,
)
_VITS = (
    VitKind("IJepaModel", "IJepaForImageClassification", model_type="ijepa", prefix="ijepa.", loads_as_ours=True),
    VitKind("ViTModel", "ViTForImageClassification", model_type="vit", prefix="vit."),
    VitKind("Dinov2Model", "Dinov2ForImageClassification", model_type="dinov2", prefix="dinov2.", **_DINOV2),
    VitKind(
        "Dinov2WithRegistersModel",
        "Dinov2WithRegistersForImageClassification",
        model_type="dinov2_with_registers",
        prefix="dinov2_with_registers.",
        **_DINOV2,
    ),
    VitKind(
        "DINOv3ViTModel",
        model_type="dinov3_vit",
        prefix="model.",
        layout=layouts.DINOV3,
        gated_layout=layouts.GATED_DINOV3,
        takes_any_size=True,
    ),
    _CLIP_VISION,
    _SIGLIP_VISION,
    _OWN_IMAGE,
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
    "resnet": ConvNetKind("ResNetModel", "ResNetForImageClassification", ResNet),
    "convnext": ConvNetKind("ConvNextModel", "ConvNextForImageClassification", ConvNext),
    TIMM_TYPE: TimmKind("TimmWrapperModel", "TimmWrapperForImageClassification", Timm),
    "vit_mae": ModelKind(backbone=MaskedAutoencoder),
    "clip": ClipKind("CLIPModel", vision=_CLIP_VISION),
    "siglip": TwoTowerKind("SiglipModel", vision=_SIGLIP_VISION),
    "jepa_dual_encoder": DualKind("JepaDualEncoder", files=(*MODEL_CODE, *DUAL_FILES)),
    "jepa_clip_classifier": ClipClassifierKind("JepaClipClassifier", files=(*MODEL_CODE, *CLIP_CLASSIFIER_CODE)),
    "jepa_slot_tokenizer": SlotsKind("JepaSlotTokenizer", files=(*MODEL_CODE, *GENERATIVE_CODE)),
    "jepa_slot_prior": PriorKind("JepaSlotPrior", files=(*MODEL_CODE, *GENERATIVE_CODE)),
}
"""The kind for each `model_type` in a config. Any other type is treated as a stock vision encoder, used frozen."""


def kind_of(model_type: object) -> ModelKind:
    return KINDS.get(str(model_type), ModelKind())


def exported_kind(models: Mapping[str, Any]) -> ModelKind:
    """Return the `ModelKind` under which an objective's exports are saved."""
    if PARENT_EXTRAS in models:
        return kind_of(models[PARENT_EXTRAS].config["stock"]["model_type"])
    model = models[""]
    own = kind_of(model.config.model_type)
    stock = kind_of(own.exported_type(model.config))
    return stock if model is model.base_model or stock.classifier_class else own


def backbone_of(encoder: Any, is_resized: bool = False) -> Backbone:
    return kind_of(encoder.config.model_type).backbone(encoder, is_resized)


def trained_backbone(model: Any) -> TrainableBackbone:
    """The backbone of a run's encoder, or of the encoder inside its classifier or other model."""
    backbone = backbone_of(model.base_model)
    assert isinstance(backbone, TrainableBackbone)
    return backbone
