"""The pre-norm transformer that encoder and predictor are both made of."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer

from .positions import Rotation


class TransformerConfig(PreTrainedConfig):
    """Named as in `IJepaConfig`, so that a stock `config.json` reads as it is."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    layer_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    scale_init_by_depth: bool = False  # Block l's two output matrices start sqrt(2 l) times smaller.
    layer_scale: bool = False  # a learned factor for each channel of each branch, as in DINOv2

    @property
    def num_blocks(self) -> int:
        return self.num_hidden_layers


def check_plain_blocks(stock_config: dict[str, Any]) -> None:
    wanted = {"hidden_act": "gelu", "qkv_bias": True, "use_swiglu_ffn": False}
    if others := [
        f"{key}={stock_config[key]!r}" for key in wanted if stock_config.get(key, wanted[key]) != wanted[key]
    ]:
        raise ValueError(f"hf_jepa's models have no blocks with {', '.join(others)}.")


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.num_heads = config.num_attention_heads
        self.qkv_proj = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, tokens: Tensor, rotation: Rotation | None = None, first_row: int = 0) -> Tensor:
        # (batch, tokens, width) -> three of (batch, heads, tokens, width / heads)
        parts = self.qkv_proj(tokens).unflatten(-1, (3, self.num_heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)  # Split first, their gradients need no reordering.
        if rotation is not None:
            query, key = rotation.apply(query), rotation.apply(key)
        mixed = F.scaled_dot_product_attention(query[:, :, first_row:] if first_row else query, key, value)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(tokens)))


class Block(GradientCheckpointingLayer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.layernorm_before = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.attention = Attention(config)
        self.layernorm_after = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.mlp = Mlp(config)
        self.attention_scale = nn.Parameter(torch.empty(config.hidden_size)) if config.layer_scale else None
        self.mlp_scale = nn.Parameter(torch.empty(config.hidden_size)) if config.layer_scale else None

    def forward(self, tokens: Tensor, rotation: Rotation | None = None, first_row: int = 0) -> Tensor:
        """Tokens before `first_row` are attended to, but get no output."""
        mixed = self.attention(self.layernorm_before(tokens), rotation, first_row)
        tokens = _added(tokens[:, first_row:] if first_row else tokens, mixed, self.attention_scale)
        return _added(tokens, self.mlp(self.layernorm_after(tokens)), self.mlp_scale)


def _added(tokens: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return tokens + (branch if scale is None else branch * scale)


class Transformer(PreTrainedModel):
    """A stack of blocks and its final norm. Subclasses add the way in and out, then call `post_init`."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]

    def add_layers(self) -> None:
        self.layers = nn.ModuleList(Block(self.config) for _ in range(self.config.num_blocks))
        self.layernorm = nn.LayerNorm(self.config.hidden_size, eps=self.config.layer_norm_eps)

    def post_init(self) -> None:
        super().post_init()
        # Not in `_init_weights`, which never sees a block, and which also runs on weights that were loaded.
        for depth, block in enumerate(self.layers if self.config.scale_init_by_depth else (), start=1):
            for output in ("attention.o_proj", "mlp.fc2"):
                block.get_parameter(f"{output}.weight").data /= (2 * depth) ** 0.5

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            init.trunc_normal_(module.weight, std=self.config.initializer_range)
            init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, Block):
            for scale in module.parameters(recurse=False):
                init.ones_(scale)


def take_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick `indices` (batch, ...) from `tokens` (batch, tokens, width), giving (batch, ..., width)."""
    flat = indices.flatten(1).unsqueeze(-1).expand(-1, -1, tokens.shape[-1])
    return tokens.gather(1, flat).unflatten(1, indices.shape[1:])
