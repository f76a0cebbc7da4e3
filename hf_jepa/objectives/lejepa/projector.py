"""The head on which LeJEPA's loss is taken. It absorbs the invariances, so the encoder may keep more."""

from torch import Tensor, nn, ones, zeros

from ...common.global_batch import global_mean

EPSILON = 1e-5


class GlobalBatchNorm(nn.Module):
    """Batch normalisation over the batch of all processes. Unlike torch's `SyncBatchNorm`, it also runs on CPUs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(ones(width))
        self.bias = nn.Parameter(zeros(width))

    def forward(self, rows: Tensor) -> Tensor:
        centred = rows.float() - global_mean(rows.float(), 0)
        return self.bias.addcmul(centred, self.weight * (global_mean(centred.square(), 0) + EPSILON).rsqrt())


class Projector(nn.Sequential):
    def __init__(self, width: int, hidden_size: int, output_size: int) -> None:
        super().__init__(
            *(nn.Linear(width, hidden_size, bias=False), GlobalBatchNorm(hidden_size), nn.ReLU()),
            *(nn.Linear(hidden_size, hidden_size, bias=False), GlobalBatchNorm(hidden_size), nn.ReLU()),
            nn.Linear(hidden_size, output_size),
        )
