"""EgoHOD's second pass: the same blocks on more frames, with adapters that convolve through time."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from .mixer import Mixed
from .positions import Grid
from .transformer import EncoderOutput
from .video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig, TubeletEmbeddings


class MotionAdapter(nn.Module):
    """A residual adapter that convolves tokens through time. It is initialised to the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width // 2
        self.down = nn.Linear(width, hidden)
        self.through_time = nn.Conv1d(hidden, hidden, kernel_size=3, padding=1, groups=hidden)
        self.pointwise = nn.Linear(hidden, hidden)
        self.up = nn.Linear(hidden, width)
        self.gain = nn.Parameter(torch.empty(1))

    def initialize(self) -> None:
        spreads = (0.02, (2 / 3) ** 0.5, (2 / self.pointwise.in_features) ** 0.5, 0.0)
        for layer, std in zip((self.down, self.through_time, self.pointwise, self.up), spreads, strict=True):
            init.normal_(layer.weight, std=std)
            init.zeros_(layer.bias)
        init.ones_(self.gain)

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        """Adapt `tokens`, which are any class tokens and then the whole grid. Class tokens pass unchanged."""
        cells = math.prod(grid)
        hidden = F.gelu(self.down(tokens[:, -cells:]))
        tracks = hidden.unflatten(1, (grid[0], -1)).permute(0, 2, 3, 1)  # (batch, places, channels, steps)
        moved = self.through_time(tracks.flatten(0, 1)).view_as(tracks).permute(0, 3, 1, 2).flatten(1, 2)
        change = self.gain * self.up(hidden + self.pointwise(moved))
        return tokens + F.pad(change, (0, 0, tokens.shape[1] - cells, 0))


class FastPass(nn.Module):
    def __init__(self, config: JepaVideoEncoderConfig, projection_dim: int, has_own_ends: bool) -> None:
        """With `has_own_ends`, the fast pass has its own patch embedding and projection, and not the slow pass's."""
        super().__init__()
        self.embeddings = TubeletEmbeddings(config) if has_own_ends else None
        self.projection = nn.Linear(config.hidden_size, projection_dim, bias=False) if has_own_ends else None
        # After the last block, an adapter could not reach CLIP's class token.
        count = config.num_hidden_layers - config.clip_embeddings
        self.adapters = nn.ModuleList(MotionAdapter(config.hidden_size) for _ in range(count))
        self.fusion = nn.Linear(2 * projection_dim, projection_dim, bias=False)

    def forward(self, encoder: JepaVideoEncoder, clips: Tensor) -> EncoderOutput:
        """Encode `clips` with the encoder's blocks and the adapters. This pass trains the adapters, not the blocks."""
        config = encoder.config
        rows, columns = (side // config.patch_size for side in clips.shape[-2:])
        grid = (clips.shape[1] // config.tubelet_size, rows, columns)
        cells = torch.arange(math.prod(grid), device=clips.device).unsqueeze(0)
        arrangement = encoder.joint_arrangement(cells, grid)._replace(holds_weights=True)
        tokens = embedded = (self.embeddings or encoder.embeddings)(clips, None, cells, grid)
        for number, block in enumerate(encoder.layers):
            tokens = block(tokens, arrangement).tokens
            if number < len(self.adapters):
                tokens = self.adapters[number](tokens, grid)
        return encoder.encoder_output(embedded, [Mixed(tokens)], cells.shape[1], output_hidden_states=False)
