"""What the video encoder and its predictor share: where positions come from, and what attends to what."""

from collections.abc import Iterator

from torch import Tensor

from .configuration import TransformerConfig
from .mixer import Arrangement, Mixed
from .positions import (
    Grid,
    coordinates_of,
    resize_table,
    resize_table_3d,
    rotation_3d,
    rotation_in_time,
    sincos_table,
    sincos_table_3d,
)
from .transformer import Transformer


class VideoTransformerConfig(TransformerConfig):
    """The configuration that video encoders and predictors share. `positions` is one of these.

    rope: 3D rotary positions as in the released V-JEPA 2. paired_rope: the same as a true rotation.
    sincos: V-JEPA's fixed 3D table. image: a 2D table, the same in every frame.
    """

    image_size: int = 256
    patch_size: int = 16
    num_frames: int = 16
    tubelet_size: int = 2
    positions: str = "rope"
    factorized: bool = False  # Each layer is a block within frames, then a block through time.

    @property
    def grid_size(self) -> int:
        return self.image_size // self.patch_size

    @property
    def grid(self) -> Grid:
        return self.num_frames // self.tubelet_size, self.grid_size, self.grid_size

    @property
    def block_mixers(self) -> list[str]:
        """The mixer of each block. In a factorised model, the blocks through time always use attention."""
        if not self.factorized:
            return self.layer_mixers
        return [mixer for in_space in self.layer_mixers for mixer in (in_space, "attention")]

    @property
    def is_stock(self) -> bool:
        return super().is_stock and self.positions == "rope"

    def new_table(self) -> Tensor | None:
        if self.positions == "sincos":
            return sincos_table_3d(self.grid, self.hidden_size)
        return sincos_table(self.grid_size, self.hidden_size) if self.positions == "image" else None

    def resized(self, table: Tensor, grid: Grid) -> Tensor:
        if self.positions == "sincos":
            return resize_table_3d(table, self.grid, grid)
        return resize_table(table, *grid[1:])


class VideoTransformer(Transformer):
    def joint_arrangement(self, cells: Tensor, grid: Grid, first_target: int = 0) -> Arrangement:
        """The `Arrangement` for blocks that see space and time together, with any rotary positions."""
        config, arrangement = self.config, self.arrangement_of(cells, grid, first_target)
        if not config.positions.endswith("rope"):
            return arrangement
        head_width, is_paired = config.hidden_size // config.num_attention_heads, config.positions == "paired_rope"
        return arrangement._replace(rotation=rotation_3d(coordinates_of(cells, grid), head_width, is_paired))

    def through_layers(
        self, tokens: Tensor, cells: Tensor, grid: Grid, first_target: int = 0, wants_inner_losses: bool = False
    ) -> Iterator[Mixed]:
        """Each layer's output for `tokens` (batch, count, width), which stand at `cells` (batch or 1, count).

        For a factorised model they must be in order of time, and at the same places in every frame.
        Any other model's last layer leaves out the tokens before `first_target`.
        """
        config = self.config
        head_width = config.hidden_size // config.num_attention_heads
        if not config.factorized:
            arrangement = self.joint_arrangement(cells, grid, first_target)
            arrangement = arrangement._replace(wants_inner_losses=wants_inner_losses)
            yield from self.through_blocks(tokens, arrangement, first_target)
            return

        batch, steps = tokens.shape[0], grid[0]
        places = cells.expand(batch, -1).reshape(batch * steps, -1) % (grid[1] * grid[2])
        in_frames = self.arrangement_of(places, (1, grid[1], grid[2]), first_target // steps)
        in_frames = in_frames._replace(wants_inner_losses=wants_inner_losses)
        in_tracks = Arrangement(rotation_in_time(steps, head_width, tokens.device))
        for in_space, in_time in zip(self.layers[::2], self.layers[1::2], strict=True):
            # (batch * steps, places, width), then (batch * places, steps, width)
            frames, losses = in_space(tokens.unflatten(1, (steps, -1)).flatten(0, 1), in_frames)
            tracks = frames.unflatten(0, (batch, steps)).transpose(1, 2).flatten(0, 1)
            tokens = in_time(tracks, in_tracks).tokens.unflatten(0, (batch, -1)).transpose(1, 2).flatten(1, 2)
            yield Mixed(tokens, None if losses is None else losses.unflatten(0, (batch, steps)).mean(dim=1))
