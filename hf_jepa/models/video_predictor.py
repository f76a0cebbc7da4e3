"""The video predictor: from the features of visible tubelets to those of hidden ones."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .video_transformer import VideoTransformer, VideoTransformerConfig


class JepaVideoPredictorConfig(VideoTransformerConfig):
    """The configuration of a `JepaVideoPredictor`."""

    model_type = "jepa_video_predictor"

    hidden_size: int = 384
    intermediate_size: int = 1536
    encoder_hidden_size: int = 1024
    num_mask_tokens: int = 1
    mask_token_per_group: bool = False  # Otherwise only the first is ever used.
    standardized_targets: bool = False  # whether it was trained to predict standardised features


class JepaVideoPredictor(VideoTransformer):
    """V-JEPA's predictor: a transformer that predicts the features of target tubelets from those of the context."""

    config_class = JepaVideoPredictorConfig
    main_input_name = "context"
    _input_embed_layer = "input_projection"
    position_embeddings: Tensor | None

    def __init__(self, config: JepaVideoPredictorConfig) -> None:
        super().__init__(config)
        self.input_projection = nn.Linear(config.encoder_hidden_size, config.hidden_size)
        self.mask_tokens = nn.Parameter(torch.empty(config.num_mask_tokens, 1, 1, config.hidden_size))
        table = config.new_table()
        self.register_buffer("position_embeddings", None if table is None else torch.empty(table.shape))
        self.add_layers()
        self.output_projection = nn.Linear(config.hidden_size, config.encoder_hidden_size)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self:
            init.zeros_(self.mask_tokens)
            if self.position_embeddings is not None:
                init.copy_(self.position_embeddings, self.config.new_table())

    def forward(self, context: Tensor, context_indices: Tensor, target_indices: Tensor, mask_token: int = 0) -> Tensor:
        """Predict each block of targets from the context alone; blocks do not see each other.

        context: (batch, kept, encoder width), the features of the cells `context_indices` (batch, kept).
        target_indices: (batch, blocks, cells). Returns (batch, blocks, cells, encoder width).
        """
        batch, blocks, count = target_indices.shape
        steps = self.config.grid[0] if self.config.factorized else 1

        def joined(known: Tensor, asked: Tensor) -> Tensor:
            """Context and targets as one sequence for each block; in a factorised model, frame by frame."""
            parts = (known.repeat_interleave(blocks, dim=0), asked)
            return torch.cat([part.unflatten(1, (steps, -1)) for part in parts], dim=2).flatten(1, 2)

        cells = joined(context_indices, target_indices.flatten(0, 1))
        tokens = joined(self.input_projection(context), self.mask_tokens[mask_token].expand(batch * blocks, count, -1))
        if (table := self.position_embeddings) is not None:
            tokens = tokens + table[0, cells % table.shape[1]]  # A 2D table serves every frame.
        for output in self.through_layers(tokens, cells, self.config.grid, first_target=context.shape[1]):
            tokens = output.tokens
        asked = tokens.unflatten(1, (steps, -1))[:, :, -count // steps :].flatten(1, 2)
        return self.output_projection(self.layernorm(asked)).unflatten(0, (batch, blocks))
