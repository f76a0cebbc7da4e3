"""The predictor: from the features of visible patches to those of hidden ones."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration import TransformerConfig
from .positions import sincos_table
from .transformer import Transformer


class JepaPredictorConfig(TransformerConfig):
    """The configuration of a `JepaPredictor`."""

    model_type = "jepa_predictor"

    hidden_size: int = 384
    intermediate_size: int = 1536
    encoder_hidden_size: int = 768
    grid_size: int = 14
    updates_context: bool = True  # Otherwise every layer attends to the context as it came in.
    standardized_targets: bool = False  # whether it was trained to predict standardised features


class JepaPredictor(Transformer):
    """I-JEPA's predictor: a transformer that predicts the features of target patches from those of the context."""

    config_class = JepaPredictorConfig
    main_input_name = "context"
    _input_embed_layer = "input_projection"
    position_embeddings: Tensor

    def __init__(self, config: JepaPredictorConfig) -> None:
        super().__init__(config)
        self.input_projection = nn.Linear(config.encoder_hidden_size, config.hidden_size)
        # Three dimensions, as in the reference: that is what gives it weight decay.
        self.mask_token = nn.Parameter(torch.empty(1, 1, config.hidden_size))
        self.register_buffer("position_embeddings", torch.empty(1, config.grid_size**2, config.hidden_size))
        self.add_layers()
        self.output_projection = nn.Linear(config.hidden_size, config.encoder_hidden_size)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self:
            init.normal_(self.mask_token, std=self.config.initializer_range)
            init.copy_(self.position_embeddings, sincos_table(self.config.grid_size, self.config.hidden_size))

    def forward(self, context: Tensor, context_indices: Tensor, target_indices: Tensor) -> Tensor:
        """Predict each block of targets from the context alone; blocks do not see each other.

        context: (batch, kept, encoder width), the features of the cells `context_indices` (batch, kept).
        target_indices: (batch, blocks, cells). Returns (batch, blocks, cells, encoder width).
        """
        batch, blocks, _ = target_indices.shape
        positions = self.position_embeddings[0]
        known = self.input_projection(context) + positions[context_indices]
        asked = self.mask_token + positions[target_indices]
        known, asked = known.unsqueeze(1).expand(-1, blocks, -1, -1).flatten(0, 1), asked.flatten(0, 1)
        tokens, kept = torch.cat([known, asked], dim=1), known.shape[1]
        cells = torch.cat([context_indices.repeat_interleave(blocks, dim=0), target_indices.flatten(0, 1)], dim=1)
        arrangement = self.arrangement_of(cells, (1, self.config.grid_size, self.config.grid_size), kept)
        *earlier, last = self.layers
        for layer in earlier:
            if self.config.updates_context:
                tokens = layer(tokens, arrangement).tokens
            else:
                tokens = torch.cat([known, layer(tokens, arrangement, kept).tokens], dim=1)
        asked = last(tokens, arrangement, kept).tokens  # Nothing reads its output for the context.
        return self.output_projection(self.layernorm(asked)).unflatten(0, (batch, blocks))
