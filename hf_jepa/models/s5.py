"""S5 (https://arxiv.org/abs/2208.04933): one diagonal complex state, shared by all channels, carried along a scan."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import initialization as init

from .configuration import TransformerConfig
from .mixer import Arrangement, Mixed, Mixer, take_tokens

CHUNK = 16
FIRST_STEPS = (0.001, 0.1)
FORGOTTEN = -40.0  # Smaller powers become zero, since a CPU is slow with the denormal numbers that they lead to.
TRUNCATED_STD = 0.87962566  # of a standard normal that is cut at 2
FUSION_DILATIONS = (1, 2, 3)


class S5(Mixer):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.scans = nn.ModuleList(StateSpace(width, config.s5_state_size) for _ in range(1 + config.s5_bidirectional))
        self.o_proj = nn.Linear(2 * width, width) if config.s5_bidirectional else nn.Identity()
        self.fusion = Fusion(width) if config.s5_fusion else None

    def forward(self, tokens: Tensor, arrangement: Arrangement, first_row: int = 0) -> Mixed:
        assert arrangement.order is not None
        orders = (arrangement.order, arrangement.order.flip(1))
        scanned = [
            take_tokens(scan(take_tokens(tokens, order)), order.argsort())
            for scan, order in zip(self.scans, orders, strict=False)
        ]
        mixed = self.o_proj(torch.cat(scanned, dim=-1))
        return Mixed((self.fusion(mixed, arrangement) if self.fusion else mixed)[:, first_row:])


class StateSpace(nn.Module):
    """state[k] = A state[k - 1] + B input[k], and output[k] = Re(C state[k]) + D input[k]. Only reals are stored."""

    def __init__(self, width: int, states: int) -> None:
        super().__init__()
        self.log_decay = nn.Parameter(torch.empty(states))  # The pole is -exp(log_decay) + i frequency.
        self.frequency = nn.Parameter(torch.empty(states))
        self.log_step = nn.Parameter(torch.empty(states))
        self.input_matrix = nn.Parameter(torch.empty(2 * states, width))  # each state's real, then imaginary row
        self.output_matrix = nn.Parameter(torch.empty(width, 2 * states))  # the same, as columns
        self.skip = nn.Parameter(torch.empty(width))

    def initialize(self) -> None:
        numbers = torch.arange(len(self.frequency), dtype=torch.float32)
        init.copy_(self.log_decay, (numbers + 0.5).log())
        init.copy_(self.frequency, math.pi * numbers)
        init.uniform_(self.log_step, *map(math.log, FIRST_STEPS))
        for matrix, size in ((self.input_matrix, len(self.frequency)), (self.output_matrix, len(self.skip))):
            std = size**-0.5 / TRUNCATED_STD
            init.trunc_normal_(matrix, std=std, a=-2 * std, b=2 * std)
        init.normal_(self.skip)

    def forward(self, tokens: Tensor) -> Tensor:
        dtype = torch.promote_types(self.skip.dtype, torch.float32)
        with torch.autocast(tokens.device.type, enabled=False):
            inputs, (batch, count, _) = tokens.to(dtype), tokens.shape
            log_a, b, c = self._discretized(dtype)
            drive = (b @ inputs.flatten(0, 1).T).view(-1, 2, batch, count).transpose(1, 2)
            states = scan(drive, log_a).transpose(1, 2).reshape(-1, batch * count)
            return (states.T @ c.T).view_as(inputs).addcmul(inputs, self.skip.to(dtype)).to(tokens.dtype)

    def _discretized(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Discretise by zero-order hold. Returns log A (states, 2), B, and the real matrix that gives Re(C state)."""
        pole = torch.stack([-self.log_decay.to(dtype).exp(), self.frequency.to(dtype)], dim=1)
        log_a = pole * self.log_step.to(dtype).exp()[:, None]
        inverse = _as_matrix(pole).mT / pole.square().sum(dim=1)[:, None, None]
        gain = (_powers(log_a, 2)[:, 1] - torch.eye(2, device=pole.device)) @ inverse  # (A - 1) / pole
        b = gain.mT @ self.input_matrix.to(dtype).unflatten(0, (-1, 2))
        signs = 1 - torch.arange(self.output_matrix.shape[1], device=pole.device) % 2 * 2
        return log_a, b.flatten(0, 1), self.output_matrix.to(dtype) * signs


def scan(drive: Tensor, log_a: Tensor) -> Tensor:
    """Compute state[k] = A state[k - 1] + drive[k], for `drive` (states, rows, real and imaginary, length).

    Within a chunk that is one matrix product. The states at the chunks' ends follow the same recurrence with a higher
    power of A, so the work is linear in the length, and the depth of the recursion logarithmic.
    """
    states, rows, _, length = drive.shape
    size = min(length, CHUNK)
    powers = _powers(log_a, size + 1)
    # From each step to each step: the power of their distance, or zero if it lies ahead
    responses = F.pad(powers[:, :size], (0, 0, 0, 0, size - 1, 0)).unfold(1, size, 1).flip(1)
    responses = responses.transpose(1, 2).reshape(states, 2 * size, 2 * size)
    if length == size:
        return (drive.flatten(2) @ responses).view_as(drive)

    chunks = F.pad(drive, (0, -length % size)).unflatten(3, (-1, size)).transpose(2, 3).reshape(states, -1, 2 * size)
    within = chunks @ responses
    ends = scan(within.view(states, rows, -1, 2, size)[..., -1].mT, size * log_a)
    carried = F.pad(ends, (1, -1)).mT.reshape(states, -1, 2)
    whole = within.baddbmm(carried, powers[:, 1:].permute(0, 2, 3, 1).flatten(2))
    return whole.view(states, rows, -1, 2, size).transpose(2, 3).flatten(3)[..., :length]


def _powers(log_a: Tensor, count: int) -> Tensor:
    """A^0 to A^(count - 1), as (states, count, 2, 2)."""
    logs, angles = (log_a[:, None] * torch.arange(count, device=log_a.device)[:, None]).unbind(-1)
    sizes = logs.clamp(min=FORGOTTEN).exp() * (logs > FORGOTTEN)
    return _as_matrix(torch.stack([sizes * angles.cos(), sizes * angles.sin()], dim=-1))


def _as_matrix(numbers: Tensor) -> Tensor:
    """Complex `numbers` (..., 2) as real 2x2 matrices that multiply a row vector, since compilers need reals."""
    real, imaginary = numbers.unbind(-1)
    return torch.stack([numbers, torch.stack([-imaginary, real], dim=-1)], dim=-2)


class Fusion(nn.Module):
    """Adds each token's neighbours in its frame, which a scan may put far away. Absent ones count as zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernels = nn.Parameter(torch.empty(width, len(FUSION_DILATIONS), 3, 3))

    def initialize(self) -> None:
        init.zeros_(self.kernels)

    def forward(self, tokens: Tensor, arrangement: Arrangement) -> Tensor:
        cells, grid, (batch, _, width) = arrangement.cells, arrangement.grid, tokens.shape
        assert cells is not None and grid is not None
        places = cells.unsqueeze(-1).expand_as(tokens)
        frames = tokens.new_zeros(batch, math.prod(grid), width).scatter(1, places, tokens)
        frames = frames.view(-1, *grid[1:], width).permute(0, 3, 1, 2)
        for kernel, dilation in zip(self.kernels.split(1, dim=1), FUSION_DILATIONS, strict=True):
            neighbours = F.conv2d(frames, kernel, padding=dilation, dilation=dilation, groups=width)
            tokens = tokens + neighbours.permute(0, 2, 3, 1).reshape(batch, -1, width).gather(1, places)
        return tokens
