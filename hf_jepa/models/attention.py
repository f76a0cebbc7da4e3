"""Softmax attention, and linear attention, whose cost is linear in the number of tokens."""

from torch import Tensor, nn
from torch.nn import functional as F

from .configuration import TransformerConfig
from .mixer import Arrangement, Mixed, Mixer, XavierLinear, join_heads, split_heads

SMALLEST_NORMALIZER = 1e-6


class Attention(Mixer):
    has_replaceable_attend = True  # by what is faster on a trainer's device

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.num_heads = config.num_attention_heads
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size)
        self.lacks_key_bias = getattr(config, "rotary_positions", False)

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value)

    def forward(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Mixed:
        query, key, value = split_heads(self.qkv_proj(tokens), 3, self.num_heads)
        if self.lacks_key_bias:  # DINOv3 has none. Rotated, it would no longer cancel in the softmax.
            key = key - self.qkv_proj.bias.view(3, self.num_heads, 1, -1)[1].to(key.dtype)
        if (rotation := arrangement.rotation) is not None:
            query, key = rotation.apply(query), rotation.apply(key)
        mixed = self.attend(query[:, :, first_row:] if first_row else query, key, value)
        return Mixed(self.o_proj(join_heads(mixed)))


class LinearAttention(Mixer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.qkv_proj = XavierLinear(config.hidden_size, 3 * config.hidden_size)
        self.o_proj = XavierLinear(config.hidden_size, config.hidden_size)

    def forward(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Mixed:
        query, key, value = split_heads(self.qkv_proj(tokens), 3, self.config.num_attention_heads)
        query = query[:, :, first_row:]
        if self.config.linear_feature_map == "elu":
            query, key = F.elu(query) + 1, F.elu(key) + 1
        # The mean over tokens, scaled on both sides of the product so as to stay within fp16's range
        scale = tokens.shape[1] ** -0.5
        mixed = query @ ((key.mT @ (value * scale)) * scale)
        if self.config.linear_normalizer:
            total = query @ key.mean(dim=2, keepdim=True).mT
            mixed = mixed / total.where(total.abs() > SMALLEST_NORMALIZER, SMALLEST_NORMALIZER)
        else:
            mixed = mixed / query.shape[-1]
        return Mixed(self.o_proj(join_heads(mixed)))
