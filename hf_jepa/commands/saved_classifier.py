"""Saving a frozen encoder and a linear model on its features of images as one transformers classifier."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs
from ..data.targets import Targets
from ..evaluation.evaluator import Subject
from ..hub.card import card_text, short_body
from ..hub.files import CARD_FILE, CONFIG_FILE, LABEL_TYPE_KEY, MODEL_PLACEHOLDER
from ..hub.usage import Readout
from ..pretrained.export import export_models, export_processor
from ..pretrained.heads import head_config, last_layers
from ..pretrained.kinds import exported_kind, trained_backbone
from ..pretrained.parent import Parent
from ..training.progress import Progress
from .frozen_model import FrozenModel


@dataclass
class NewClassifier:
    outputs: Outputs
    folder: Path
    frozen: FrozenModel
    may_change_pooling: bool
    first_column = 0  # of the last layer's input, at which the features begin

    @cached_property
    def parent(self) -> Parent:
        return Parent.open(self.frozen.saved.name)

    def match(self) -> None:
        """Find the features in what the classifier's last layer reads. If they are not there, extract that instead."""
        frozen, encoder = self.frozen, self.frozen.encoder
        classifier = self._build(Targets("multiclass", ["a", "b"])).to(frozen.device)
        if len(layers := last_layers(classifier)) != 1:
            raise UsageError(f"--save cannot make a classifier of {frozen.saved.name}, which would have two heads.")

        @torch.no_grad()
        def head_input(pixel_values: Tensor) -> Tensor:
            seen: list[Tensor] = []
            with layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
                classifier(pixel_values.to(frozen.device))
            if seen[0].shape[2:].numel() > 1:
                raise UsageError(f"--save cannot make a classifier of {frozen.saved.name}, whose head reads a grid.")
            return seen[0].flatten(1)

        shape = (1, encoder.prepare.reader.settings.num_channels, encoder.image_size, encoder.image_size)
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        features = encoder.exact()(noise, frozen.pooling)
        for number, part in enumerate(head_input(noise).split(features.shape[1], dim=1)):
            if part.shape == features.shape and (part - features).norm() < 1e-3 * features.norm():
                self.first_column = number * features.shape[1]
                return
        if not self.may_change_pooling:
            raise UsageError(
                f"A classifier on {frozen.saved.name} cannot read the pooling {frozen.pooling}. Leave it out."
            )
        say("Note: the features are pooled as the saved classifier pools them.")
        subject = Subject("encoder", lambda batch, _: encoder.run(head_input, batch, "head"), prepare=encoder.prepare)
        frozen.extractor = frozen.extractor_of(subject, encoder)

    @torch.no_grad()
    def write(self, targets: Targets, fitted: nn.Linear, expectation: str) -> None:
        classifier, encoder, lineage = self._build(targets), self.frozen.encoder, self.parent.lineage
        [layer] = last_layers(classifier)
        layer.weight.zero_().flatten(1).narrow(1, self.first_column, fitted.in_features).copy_(fitted.weight)
        layer.bias.copy_(fitted.bias)
        models, data, readout = {"": classifier}, encoder.prepare.as_settings(), Readout(encoder.image_size)
        data.label_type = targets.label_type
        origin = lineage.sentence("The encoder is")
        body = short_body(
            f"A linear layer on a frozen encoder, fitted by hf_jepa. {origin} {expectation}",
            exported_kind(models).usage(MODEL_PLACEHOLDER, data, readout, is_classifier=True),
            f"{lineage.terms()} The terms of the training data may apply as well.",
        )
        card = card_text(
            "Image classifier", body, lineage.licence, [lineage], pipeline_tag="image-classification", tags=["hf_jepa"]
        )
        with self.outputs.writing_into(self.folder, last=CONFIG_FILE) as staging:
            export_models(models, staging, Progress().run_id, "classify", readout=readout, data=data)
            export_processor(staging, encoder.image_size, data)
            (staging / CARD_FILE).write_text(card, encoding="utf-8")
        say(f"Saved the classifier in {self.folder}")

    def _build(self, targets: Targets) -> Any:
        encoder = self.parent.backbone.at_size(self.frozen.encoder.image_size)
        # The encoder may have come from a classifier of another type of label.
        head = {"problem_type": None, LABEL_TYPE_KEY: "multiclass"} | head_config(targets)
        return trained_backbone(encoder).with_head(head)
