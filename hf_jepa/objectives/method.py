"""What a method's settings build: its objective, with the weights of any parent, and what a run needs beside it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..backbones.settings import ModelSettings
from ..backbones.vit.backbone import load_resized
from ..data.opening import RunData
from ..data.reading import ImageReader
from ..data.table import SampleTable
from ..pretrained.kinds import trained_backbone
from ..pretrained.parent import Parent
from ..training.objective import Objective


class FeatureCache(Protocol):
    """A frozen network's outputs, on which a method trains instead of on pixels."""

    @property
    def reader(self) -> ImageReader:
        """The reader that returns an image's cached features, once `fill` has run."""

    @property
    def subset(self) -> SampleTable | None:
        """The images to train on, if not all."""

    def fill(self, model: Any, images: SampleTable, workers: int) -> float:
        """Fill the cache using the main exported `model`. Every process calls this, after a resume loads weights.

        Returns the seconds of work that a dry run left out.
        """


@dataclass(frozen=True)
class Method:
    objective: Objective
    start: str = "with a new head"  # what is used with the parent's encoder, for the printed plan
    pooling: str = "mean"  # of the features that are scored, which the export records
    files: Mapping[str, str] = field(default_factory=dict)  # Checkpoints keep them, so a resume needs no parent.
    tokenizer_files: Mapping[str, str] = field(default_factory=dict)  # for the export of a model that reads text
    config_values: Mapping[str, Any] = field(default_factory=dict)  # that the export records for a later run
    for_export: Callable[[Any], Any] = lambda model: model  # a last change to a copy, which training must not see
    feature_cache: Callable[[ImageReader, RunData], FeatureCache | None] = lambda reader, data: None


def load_parent(objective: Objective, parent: Parent | None, model: ModelSettings) -> None:
    """Load the encoder and predictor of any `parent` into the trained networks and into their averages."""
    if parent is None:
        return
    undo_whitening(parent, model)
    exports = objective.exports()

    def copies_of(name: str) -> list:
        return list(next((pair for pair in objective.ema_pairs() if exports[name] in pair), [exports[name]]))

    for encoder in copies_of(""):
        trained_backbone(encoder).load_parent(parent.encoder)
    if parent.predictor and "predictor" in exports:
        for predictor in copies_of("predictor"):
            load_resized(parent.predictor, predictor)


def freeze_lower_stages(objective: Objective, model: ModelSettings) -> None:
    """Apply `model.trainable_layers` to the objective's encoder, or to the trained one if it exports an average."""
    exported = objective.exports()[""]
    trained = next((each for each, average in objective.ema_pairs() if average is exported), exported)
    for stage in trained_backbone(trained).frozen_stages(model):
        stage.requires_grad_(False)


def undo_whitening(parent: Parent, model: ModelSettings) -> None:
    """Remove a parent's feature whitening if this run does its own, because it would hide a collapse."""
    if model.whiten_features and parent.may_be_whitened:
        parent.encoder.layernorm.reset_parameters()
