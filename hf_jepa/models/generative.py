"""Layers and weight initialisation that the slot tokenizer and the prior share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers import initialization as init

from .flow import SmallLinear, ZeroLinear
from .mixer import join_heads, split_heads

KeysAndValues = tuple[Tensor, Tensor]  # each (batch, heads, tokens, head width)
INITIAL_STD = 0.02


class PrefixAttention(nn.Module):
    """Self-attention that also attends, unmasked, to a prefix that is given as keys and values."""

    def __init__(self, width: int, heads: int, is_causal: bool, linear: type[nn.Linear] = nn.Linear) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.q_proj, self.o_proj = linear(width, width, bias=False), linear(width, width, bias=False)
        self.kv_proj = linear(width, 2 * width, bias=False)

    def keys_and_values(self, tokens: Tensor) -> KeysAndValues:
        key, value = split_heads(self.kv_proj(tokens), 2, self.heads)
        return key, value

    def forward(self, tokens: Tensor, earlier: KeysAndValues | None = None) -> tuple[Tensor, KeysAndValues]:
        """Return the attention output, and the keys and values of all tokens so far."""
        [query], (key, value), mask = (
            split_heads(self.q_proj(tokens), 1, self.heads),
            self.keys_and_values(tokens),
            None,
        )
        if earlier is not None:
            key, value = torch.cat([earlier[0], key], dim=2), torch.cat([earlier[1], value], dim=2)
            if self.is_causal:
                mask = tokens.new_ones(tokens.shape[1], key.shape[2], dtype=torch.bool).tril(earlier[0].shape[2])
        mixed = F.scaled_dot_product_attention(query, key, value, mask, is_causal=self.is_causal and mask is None)
        return self.o_proj(join_heads(mixed)), (key, value)


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


def table(rows: int, width: int) -> nn.Parameter:
    """A table of learned vectors (1, rows, width). The leading 1 keeps Muon, which is for linear maps, off it."""
    return nn.Parameter(torch.empty(1, rows, width))


class GenerativeModel(PreTrainedModel):
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block", "SlotBlock", "DecoderBlock", "PriorBlock"]

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear):
            if isinstance(module, ZeroLinear | SmallLinear):
                init.normal_(module.weight, std=INITIAL_STD * isinstance(module, SmallLinear))
            else:
                init.xavier_uniform_(module.weight)
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
            if module.weight is not None:
                init.ones_(module.weight)
        else:
            for parameter in module.parameters(recurse=False):
                init.normal_(parameter, std=getattr(module, "table_std", INITIAL_STD))
        if (bias := getattr(module, "bias", None)) is not None:
            init.zeros_(bias)
