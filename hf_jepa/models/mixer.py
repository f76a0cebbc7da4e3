"""What a token mixer is given, and what it gives back."""

from typing import NamedTuple

from torch import Tensor, nn

from .positions import Grid, Rotation


class Arrangement(NamedTuple):
    """Where the tokens stand. They are never reordered between layers: a mixer that scans sorts them itself."""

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
        """`tokens` are (batch, count, width). Those before `first_row` are read, but get no output."""
        raise NotImplementedError

    def initialize(self) -> None:
        """Draw the tensors that it owns directly, with `transformers.initialization`, which spares loaded ones."""


class XavierLinear(nn.Linear):
    """Starts uniform with variance 1 / inputs, as published. With `initializer_range` these mixers would be silent."""


def take_tokens(tokens: Tensor, indices: Tensor) -> Tensor:
    """Pick `indices` (batch, ...) from `tokens` (batch, tokens, width), giving (batch, ..., width)."""
    flat = indices.flatten(1).unsqueeze(-1).expand(len(tokens), -1, tokens.shape[-1])
    return tokens.gather(1, flat).unflatten(1, indices.shape[1:])


def split_heads(projected: Tensor, parts: int, heads: int) -> list[Tensor]:
    """(batch, tokens, parts * width) to `parts` of (batch, heads, tokens, width / heads)."""
    # Split first, their gradients need no reordering.
    return [part.transpose(1, 2) for part in projected.unflatten(-1, (parts, heads, -1)).unbind(2)]


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)
