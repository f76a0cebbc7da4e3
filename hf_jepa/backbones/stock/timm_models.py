"""A timm model with the interface of a transformers model. Importing this file imports timm.

The stock `TimmWrapperModel`, as which these are exported, would replace timm's initial weights with its own.
"""

from typing import Any

import timm
from torch import Tensor, nn
from transformers import PreTrainedModel, TimmWrapperConfig
from transformers.modeling_outputs import BaseModelOutputWithNoAttention, ImageClassifierOutputWithNoAttention

from ...common.errors import UsageError


class _TimmModel(PreTrainedModel):
    config_class = TimmWrapperConfig
    main_input_name = "pixel_values"
    supports_gradient_checkpointing = _supports_sdpa = True

    def _init_weights(self, module: nn.Module) -> None:
        """timm has done so."""

    def _set_gradient_checkpointing(self, enable: bool = True, *_: Any, **__: Any) -> None:
        try:
            self.base_model.timm_model.set_grad_checkpointing(enable)
        except (AssertionError, AttributeError, NotImplementedError) as error:
            raise UsageError(f"timm's {self.config.architecture} has no gradient_checkpointing.") from error

    def get_input_embeddings(self) -> None:
        """It has none. Accelerate asks for them before it shards a model."""


class TimmEncoder(_TimmModel):
    """If its config has labels, it also holds timm's classifier, which only a `TimmClassifier` runs."""

    def __init__(self, config: TimmWrapperConfig) -> None:
        super().__init__(config)
        self.timm_model: Any = timm.create_model(
            config.architecture, num_classes=config.num_labels, **config.model_args or {}
        )
        self.post_init()

    def forward(self, pixel_values: Tensor) -> BaseModelOutputWithNoAttention:
        return BaseModelOutputWithNoAttention(last_hidden_state=self.timm_model.forward_features(pixel_values))


class TimmClassifier(_TimmModel):
    base_model_prefix = "encoder"

    def __init__(self, config: TimmWrapperConfig) -> None:
        super().__init__(config)
        self.encoder = TimmEncoder(config)
        self.post_init()

    def forward(self, pixel_values: Tensor) -> ImageClassifierOutputWithNoAttention:
        states = self.encoder(pixel_values).last_hidden_state
        return ImageClassifierOutputWithNoAttention(logits=self.encoder.timm_model.forward_head(states))
