"""The prior's head: an MLP that gives the velocity of one slot, in place of a softmax."""

from torch import Tensor, cat, nn

from .flow import Modulation, TimeEmbedding, ZeroLinear, modulated


class HeadBlock(nn.Module):
    def __init__(self, width: int, joined_width: int) -> None:
        super().__init__()
        self.norm, self.modulation = nn.LayerNorm(width, eps=1e-6), Modulation(width, 3)
        self.mlp = nn.Sequential(nn.Linear(width + joined_width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, hidden: Tensor, modulator: Tensor, joined: list[Tensor]) -> Tensor:
        shift, scale, gate = self.modulation(modulator)
        return hidden + gate * self.mlp(cat([modulated(self.norm(hidden), shift, scale), *joined], dim=-1))


class FlowHead(nn.Module):
    def __init__(self, slot_dim: int, condition_width: int, width: int, depth: int, conditioning: str) -> None:
        """The condition is concatenated to each block's input (`concat`), or added to the time embedding (`adaln`)."""
        super().__init__()
        self.joins = conditioning == "concat"
        self.input, self.condition = nn.Linear(slot_dim, width), nn.Linear(condition_width, width)
        self.time = TimeEmbedding(width)
        self.blocks = nn.ModuleList(HeadBlock(width, width * self.joins) for _ in range(depth))
        self.norm, self.modulation = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False), Modulation(width, 2)
        self.output = ZeroLinear(width * (1 + self.joins), slot_dim)

    def forward(self, conditions: Tensor, points: Tensor, times: Tensor) -> Tensor:
        """Predict the velocity at `points`. Every argument, and the result, has one row for each slot."""
        hidden, time, condition = (
            self.input(points.to(self.input.weight.dtype)),
            self.time(times),
            self.condition(conditions),
        )
        modulator, joined = (time, [condition]) if self.joins else (time + condition, [])
        for block in self.blocks:
            hidden = block(hidden, modulator, joined)
        return self.output(cat([modulated(self.norm(hidden), *self.modulation(modulator)), *joined], dim=-1))
