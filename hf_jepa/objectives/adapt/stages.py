"""Running a part of a vision transformer, on all of its tokens or on a few."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.encoder import AttentionPool, Embeddings
from ...models.mixer import take_tokens
from ...models.positions import Grid
from ...models.transformer import Block
from ...models.video_encoder import TubeletEmbeddings


@dataclass(frozen=True, eq=False)
class Stages:
    """Runs any consecutive `Vit.stages` of `encoder`, or copies of them, on images of `side` x `side` patches.

    The stem takes pixels. The others take tokens (batch, count, width): any class token and registers, then patches.
    """

    encoder: Any
    side: int

    def outputs(self, stages: Sequence[nn.Module], inputs: Tensor) -> Iterator[Tensor]:
        """Yield the output of each of `stages`, which are the stem or blocks, for whole images."""
        cells = torch.arange(self.side**2, device=inputs.device).unsqueeze(0)
        arrangement = self._arranged(F.pad(cells, (self.encoder.config.leading_tokens, 0), value=-1))
        for stage in stages:
            inputs = stage(inputs, None) if isinstance(stage, Embeddings) else stage(inputs, arrangement).tokens
            yield inputs

    def patch_mean(self, tokens: Tensor) -> Tensor:
        """The mean (batch, width) of a block's patches, each normalised so that none dominates."""
        patches = tokens[:, self.encoder.config.leading_tokens :].float()
        return F.layer_norm(patches, patches.shape[-1:]).mean(dim=1)

    def finish(
        self, stages: Sequence[nn.Module], inputs: Tensor, keep: Tensor, pooling: str, patches: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Run the encoder's last `stages` on the patches `keep` (batch, kept) of whole `inputs`.

        Returns the pooled features (batch, width), and those of the last few kept `patches` (batch, patches, width).
        """
        leading, kept = self.encoder.config.leading_tokens, keep.shape[1]
        head: Any = next((stage for stage in stages if isinstance(stage, AttentionPool)), None)
        reads_class_token = pooling != "mean" and head is None
        # Registers, patches, class token: the last block can then skip all before the tokens that are read.
        first = torch.arange(leading, device=keep.device).expand(len(keep), -1)
        rows = torch.cat([first[:, 1:], keep + leading, first[:, :1]], dim=1)
        if isinstance(stages[0], Embeddings):
            in_order = torch.arange(leading, leading + kept, device=keep.device).expand(len(keep), -1)
            tokens = take_tokens(stages[0](inputs, keep), torch.cat([first[:, 1:], in_order, first[:, :1]], dim=1))
        else:
            tokens = take_tokens(inputs, rows).float()
        arrangement, read = self._arranged((rows - leading).clamp(min=-1)), patches if reads_class_token else kept
        blocks = [stage for stage in stages if isinstance(stage, Block)]
        first_read = rows.shape[1] - read - min(1, leading)
        for block in blocks:
            tokens = block(tokens, arrangement, first_read if block is blocks[-1] else 0).tokens
        norm = next(stage for stage in stages if isinstance(stage, nn.LayerNorm))
        tokens = norm(tokens if blocks else tokens[:, first_read:])
        cells = tokens[:, :read]
        pooled = tokens[:, -1] if reads_class_token else cells.mean(dim=1) if pooling == "mean" else head(cells)
        return pooled, cells[:, read - patches :]

    def _arranged(self, cells: Tensor) -> Any:
        return self.encoder.arrange(cells, self.side, self.side)


class ClipStages(Stages):
    """The same for a video encoder with no class token. What is pooled is (batch, steps, width)."""

    @property
    def grid(self) -> Grid:
        return self.encoder.config.grid[0], self.side, self.side

    def outputs(self, stages: Sequence[nn.Module], inputs: Tensor) -> Iterator[Tensor]:
        cells = torch.arange(self.grid[0] * self.side**2, device=inputs.device).unsqueeze(0)
        for stage in stages:
            inputs = self._through(stage, inputs, None, cells)
            yield inputs

    def patch_mean(self, tokens: Tensor) -> Tensor:
        return self._mean_of_each_step(F.layer_norm(tokens.float(), tokens.shape[-1:]))

    def finish(
        self, stages: Sequence[nn.Module], inputs: Tensor, keep: Tensor, pooling: str, patches: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The places `keep` are kept at every step."""
        first_cells = torch.arange(self.grid[0], device=keep.device)[:, None] * self.side**2
        cells = (first_cells + keep[:, None]).flatten(1)
        tokens = inputs if isinstance(stages[0], TubeletEmbeddings) else take_tokens(inputs, cells).float()
        for stage in stages:
            tokens = self._through(stage, tokens, cells, cells)
        return self._mean_of_each_step(tokens), tokens[:, tokens.shape[1] - patches :]

    def _through(self, stage: nn.Module, inputs: Tensor, keep: Tensor | None, cells: Tensor) -> Tensor:
        if isinstance(stage, TubeletEmbeddings):
            return stage(inputs, keep, cells, self.grid)
        if isinstance(stage, Block):
            return stage(inputs, self.encoder.joint_arrangement(cells, self.grid)).tokens
        return stage(inputs)

    def _mean_of_each_step(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(1, (self.grid[0], -1)).mean(dim=2)
