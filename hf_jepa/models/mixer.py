"""The interface of token mixers: attention, and the layers that can replace it in a block."""

from typing import NamedTuple

from torch import Tensor, nn

from .positions import Grid, Rotation


class Arrangement(NamedTuple):
    """Token positions and options for a mixer. Tokens keep their order between layers: a scan sorts them itself."""

    rotation: Rotation | None = None
    order: Tensor | None = None  # (batch or 1, tokens): their rows, in the order of the scan
    cells: Tensor | None = None  # (batch or 1, tokens): their places in `grid`
    grid: Grid | None = None
    wants_inner_losses: bool = False
    holds_weights: bool = False  # Gradients pass through the blocks, and none reaches their weights.


class Mixed(NamedTuple):
    tokens: Tensor
    inner_losses: Tensor | None = None  # (batch, inner steps + 1), of a mixer that trains on its input


class Mixer(nn.Module):
    def forward(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Mixed:
        """Mix `tokens` (batch, count, width). Those before `first_row` are read, but get no output."""
        raise NotImplementedError

    def initialize(self) -> None:
        """Initialise the mixer's own tensors. Use `transformers.initialization`, which skips loaded ones."""


class XavierLinear(nn.Linear):
    """A linear layer initialised uniformly with variance 1 / inputs, as the mixers' papers do.

    With `initializer_range`, the output of those mixers would be close to zero.
    """


def take_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick `indices` (batch, ...) from `tokens` (batch, tokens, width), giving (batch, ..., width)."""
    flat = indices.flatten(1).unsqueeze(-1).expand(tokens.shape[0], -1, tokens.shape[-1])
    return tokens.gather(1, flat).unflatten(1, indices.shape[1:])


def split_heads(projected: Tensor, parts: int, heads: int) -> list[Tensor]:
    """Split (batch, tokens, parts * width) into `parts` tensors of (batch, heads, tokens, width / heads)."""
    # Splitting before the transpose means that the gradients need no reordering.
    return [part.transpose(1, 2) for part in projected.unflatten(-1, (parts, heads, -1)).unbind(2)]


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)
