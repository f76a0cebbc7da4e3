"""Putting a parent's weights into an objective that has just been built."""

from ..backbones.settings import ModelSettings
from ..backbones.vit.backbone import load_resized
from ..pretrained.kinds import trained_backbone
from ..pretrained.parent import Parent
from ..training.objective import Objective


def load_weights(objective: Objective, parent: Parent) -> None:
    """Load the parent's encoder and predictor into the trained networks and into their averages."""
    exports = objective.exports()

    def copies_of(name: str) -> list:
        return list(next((pair for pair in objective.ema_pairs() if exports[name] in pair), [exports[name]]))

    for model in copies_of(""):
        trained_backbone(model).load_parent(parent.encoder)
    for predictor in copies_of("predictor") if parent.predictor and "predictor" in exports else ():
        load_resized(parent.predictor, predictor)


def freeze_lower_stages(objective: Objective, model: ModelSettings) -> None:
    """Apply `model.trainable_layers` to the objective's encoder, or to the trained one if it exports an average."""
    exported = objective.exports()[""]
    trained = next((each for each, average in objective.ema_pairs() if average is exported), exported)
    for stage in trained_backbone(trained).frozen_stages(model):
        stage.requires_grad_(False)


def undo_whitening(parent: Parent, model: ModelSettings) -> None:
    """Remove a LeJEPA parent's feature whitening if this run does its own, because it would hide a collapse."""
    if model.whiten_features and parent.objective == "lejepa":
        parent.encoder.layernorm.reset_parameters()
