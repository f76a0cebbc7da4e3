"""The defaults with which LeJEPA and I-JEPA learn the most from few images in little time."""

from typing import TYPE_CHECKING

from ...backbones.settings import IMAGE_KEYS, VIT_KEYS, ModelSettings
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings

if TYPE_CHECKING:
    from ..facts import RunFacts

FLAT_CONTRAST_SHARE = 0.4  # Below it, images differ mostly in their overall colour, which views should then keep.
MIN_IMAGES_TO_WHITEN = 500  # Whitening a handful would make them all equally far apart.


def choose_encoder(training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
    """Choose the optimiser, the whitening of features, and for a short run on a CPU a shallow encoder."""
    training.fill(optim="adamw" if model.init_from else "muon")
    may_whiten = facts.parent is None or facts.parent.may_be_whitened
    has_enough = facts.images is None or facts.images >= MIN_IMAGES_TO_WHITEN
    can_whiten = model.can_whiten and model.only_attends and model.trainable_layers == "all"
    can_whiten &= not model.frame_by_frame  # What stays still in a clip would then drown what moves.
    model.fill(whiten_features=may_whiten and can_whiten and has_enough and not facts.budget.is_smoke_test)
    if facts.has_gpu or facts.budget.is_long or model.has_given_shape:
        return
    if model.can_whiten and not any(map(model.is_set, ("size", "num_hidden_layers", "intermediate_size"))):
        model.fill(num_hidden_layers=3, intermediate_size=192)  # as dear as `nano`'s two layers, and better
        training.fill(lr_scheduler_type="linear")
        if training.optim == "muon" and training.base_learning_rate is None:
            training.fill(learning_rate=0.01)
    model.fill(size="nano")


def choose_views(views: AugmentationSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
    """Choose the crops, the colour jitter and the whitening of patches."""
    model.fill(whiten_patches=model.can_whiten_patches(len(data.image_mean)))
    are_flat = facts.survey.contrast_share < FLAT_CONTRAST_SHARE
    if are_flat and data.is_plain_rgb and not views.is_set("color_distortion"):
        views.fill(color_distortion=0.2, grayscale_probability=0.0)
    views.fill(crop_scale=(0.3, 1.0), color_distortion=0.5 if data.is_plain_rgb else 0.0)


def head_size(model: ModelSettings) -> int:
    """The width of the hidden layers of a head on the pooled features."""
    return min(2048, 8 * model.hidden_size // 3)


def prefer_resnet(model: ModelSettings) -> None:
    """Choose a ResNet, unless a key that only a vision transformer has is given."""
    if not model.changed([*VIT_KEYS, *IMAGE_KEYS]):
        model.fill(architecture="resnet")
