"""Saving a frozen encoder and a linear model on its features of clips as one transformers classifier."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from ..backbones.stock.timm_backbone import Timm
from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs
from ..data.targets import Targets
from ..hub.card import card_text, short_body
from ..hub.files import CARD_FILE, CONFIG_FILE, MODEL_PLACEHOLDER, WINDOW_KEY
from ..hub.usage import ClipReadout, Readout
from ..models.clip_classifier import JepaClipClassifier, JepaClipClassifierConfig
from ..pretrained.export import Export
from ..pretrained.heads import head_config
from ..pretrained.kinds import trained_backbone
from ..pretrained.parent import Parent
from ..pretrained.video_encoder import VideoEncoder
from ..training.progress import Progress
from .frozen_model import FrozenModel


@dataclass
class NewVideoClassifier:
    """It reads any pooling of a frame and of time, so the labels may still choose those."""

    outputs: Outputs
    folder: Path
    frozen: FrozenModel
    seconds: float  # the usual length of the labelled clips

    @cached_property
    def parent(self) -> Parent:
        return Parent.open(self.frozen.saved.name)

    def match(self) -> None:
        """Take the features from the very network that will be saved."""
        frozen = self.frozen
        if frozen.pooling in ("aligned", "last4"):
            raise UsageError(f"A video classifier cannot read the pooling {frozen.pooling}. Pass --pooling mean.")
        if isinstance(self.parent.backbone, Timm):
            raise UsageError("--save cannot make a video classifier of a timm model. Use a ViT, ResNet or ConvNeXt.")
        network = self.parent.backbone.at_size(frozen.encoder.image_size).to(frozen.device).eval()
        frozen.encoder = replace(frozen.encoder, backbone=trained_backbone(network), dual=None)

    @torch.no_grad()
    def write(self, targets: Targets, fitted: nn.Linear, expectation: str) -> None:
        encoder, lineage = self.frozen.encoder, self.parent.lineage
        assert isinstance(encoder, VideoEncoder)
        network, reader = encoder.backbone.model, encoder.prepare.reader
        config = JepaClipClassifierConfig(
            vision_config=network.config,
            pooling=self.frozen.pooling,
            time_pooling=encoder.time_pooling,
            feature_size=fitted.in_features,
            num_frames=reader.num_frames,
            **head_config(targets),
        )
        classifier = JepaClipClassifier(config).eval()
        classifier.vision_model.load_state_dict(network.state_dict())
        classifier.classifier.load_state_dict(fitted.state_dict())
        clips = ClipReadout(reader.num_frames, encoder.time_pooling, is_by_frame=False, stretches=reader.stretches)
        export = Export(
            {"": classifier},
            Readout(encoder.image_size, self.frozen.pooling, clips=clips),
            reader.settings.model_copy(update={"label_type": targets.label_type}),
            {WINDOW_KEY: self.seconds},
        )
        origin = lineage.sentence("The encoder is")
        body = short_body(
            f"A linear layer on a frozen encoder, fitted by hf_jepa. {origin} {expectation}",
            export.usage(MODEL_PLACEHOLDER, is_classifier=True),
            f"{lineage.terms()} The terms of the training data may apply as well.",
        )
        card = card_text(
            "Video classifier", body, lineage.licence, [lineage], pipeline_tag="video-classification", tags=["hf_jepa"]
        )
        with self.outputs.writing_into(self.folder, last=CONFIG_FILE) as staging:
            export.write(staging, Progress().run_id, "classify")
            (staging / CARD_FILE).write_text(card, encoding="utf-8")
        say(f"Saved the classifier in {self.folder}")
