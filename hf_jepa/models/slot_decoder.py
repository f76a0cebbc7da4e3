"""A small diffusion transformer over pixels, which reads slots as further tokens."""

from torch import Tensor, cat, nn
from torch.nn import functional as F
from transformers.modeling_layers import GradientCheckpointingLayer

from .flow import Modulation, TimeEmbedding, ZeroLinear, modulated
from .generative import PrefixAttention, mlp, table


class DecoderBlock(GradientCheckpointingLayer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.attention = PrefixAttention(width, heads, is_causal=False)
        self.mlp = mlp(width)
        self.modulation = Modulation(width, 6)

    def forward(self, tokens: Tensor, time: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(time)
        tokens = tokens + gate * self.attention(modulated(self.norm(tokens), shift, scale))[0]
        return tokens + mlp_gate * self.mlp(modulated(self.norm(tokens), mlp_shift, mlp_scale))


class PixelDecoder(nn.Module):
    table_std = 0.5  # Smaller positions are lost beside a patch of noise.

    def __init__(self, grid: int, patch: int, slots: int, slot_dim: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.patch = patch
        self.patch_projection, self.slot_projection = nn.Linear(3 * patch**2, width), nn.Linear(slot_dim, width)
        self.positions = table(grid**2 + slots, width)
        self.time = TimeEmbedding(width)
        self.blocks = nn.ModuleList(DecoderBlock(width, heads) for _ in range(depth))
        self.norm, self.modulation = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False), Modulation(width, 2)
        self.output = ZeroLinear(width, 3 * patch**2)

    def forward(self, slots: Tensor, points: Tensor, times: Tensor) -> Tensor:
        """The velocity of `points` (batch, 3, side, side)."""
        slots = slots.to(self.positions.dtype)
        patches = F.pixel_unshuffle(points.to(slots.dtype), self.patch).flatten(2).transpose(1, 2)
        tokens = cat([self.patch_projection(patches), self.slot_projection(slots)], dim=1) + self.positions
        time = self.time(times).unsqueeze(1)
        for block in self.blocks:
            tokens = block(tokens, time)
        learned = self.output(modulated(self.norm(tokens[:, : patches.shape[1]]), *self.modulation(time)))
        learned = F.pixel_shuffle(
            learned.transpose(1, 2).unflatten(2, (-1, points.shape[-1] // self.patch)), self.patch
        )
        # The network predicts the clean image, because a patch's noise would not fit through a narrow network.
        return (learned.float() - points) / (1 - times).clamp(min=0.1).view(-1, 1, 1, 1)
