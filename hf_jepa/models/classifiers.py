"""Encoders with a classification head. Each pools its tokens as transformers' class for its architecture does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import ImageClassifierOutput

from .encoder import JepaEncoder, JepaEncoderConfig
from .layouts import VIT, VJEPA2_ENCODER
from .transformer import EncoderOutput
from .video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig


@dataclass
class ClassifierOutput(ImageClassifierOutput):
    inner_losses: dict[int, Tensor] | None = None


class Classifier(PreTrainedModel):
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]

    def add_head(self, width: int) -> None:
        self.pre_logits = nn.Linear(width, width) if self.config.pre_logits else None
        self.classifier = nn.Linear(width, self.config.num_labels)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if module is self.classifier:
            init.zeros_(self.classifier.weight)
            init.constant_(self.classifier.bias, self.config.head_bias)
        elif module is self.pre_logits:
            init.normal_(module.weight, std=module.in_features**-0.5)
            init.zeros_(module.bias)
        else:
            super()._init_weights(module)

    def classified(self, pooled: Tensor, encoded: EncoderOutput, labels: Tensor | None) -> ClassifierOutput:
        logits = self.classifier(self.pre_logits(pooled).tanh() if self.pre_logits else pooled)
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        return ClassifierOutput(loss, logits, encoded.hidden_states, inner_losses=encoded.inner_losses)


class JepaForImageClassification(Classifier):
    """A `JepaEncoder` with a classification head. It returns logits, and a loss if `labels` are given."""

    config_class = JepaEncoderConfig
    base_model_prefix = "ijepa"
    main_input_name = "pixel_values"

    def __init__(self, config: JepaEncoderConfig) -> None:
        super().__init__(config)
        self.ijepa = JepaEncoder(config)
        self.add_head(config.hidden_size * (2 if config.layer_scale else 1))
        self.post_init()

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None, **options: Any) -> ClassifierOutput:
        encoded = self.ijepa(pixel_values, **options)
        pooled = encoded.class_token if self.config.class_token else encoded.pooler_output
        if self.config.layer_scale:  # DINOv2 reads both.
            pooled = torch.cat([pooled, encoded.pooler_output], dim=1)
        return self.classified(pooled, encoded, labels)


class JepaForVideoClassification(Classifier):
    """A `JepaVideoEncoder` with a classification head. It returns logits, and a loss if `labels` are given."""

    config_class = JepaVideoEncoderConfig
    base_model_prefix = "vjepa2"
    main_input_name = "pixel_values_videos"

    def __init__(self, config: JepaVideoEncoderConfig) -> None:
        super().__init__(config)
        self.vjepa2 = JepaVideoEncoder(config)
        self.pooler = _stock_pooler(config) if config.is_stock else None
        self.add_head(config.hidden_size)
        self.post_init()

    def forward(self, pixel_values_videos: Tensor, labels: Tensor | None = None, **options: Any) -> ClassifierOutput:
        encoded = self.vjepa2(pixel_values_videos, **options)
        pooled = self.pooler(encoded.last_hidden_state) if self.pooler else encoded.pooler_output
        return self.classified(pooled, encoded, labels)


def _stock_pooler(config: JepaVideoEncoderConfig) -> nn.Module:
    from transformers.models.vjepa2.modeling_vjepa2 import VJEPA2AttentivePooler, VJEPA2Config

    shared = ("hidden_size", "num_attention_heads", "layer_norm_eps", "num_pooler_layers")
    stock = VJEPA2Config(**{key: getattr(config, key) for key in shared}, mlp_ratio=config.stock_mlp_ratio)
    stock._attn_implementation = "sdpa"
    return VJEPA2AttentivePooler(stock)


VIT.register(JepaForImageClassification)
VJEPA2_ENCODER.register(JepaForVideoClassification)
