"""The interface between the trainer and a training method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..common.fast_attention import use_fast_attention
from ..data.loading import Batch, BatchBuilder
from .settings import TrainingSettings


class Clock(NamedTuple):
    """The current optimiser step, counted from 1, and the total number of steps in the run."""

    step: int  # the optimiser step being taken, from 1
    max_steps: int


class Loss(NamedTuple):
    """The result of an objective's `forward`. The trainer averages each field over micro-batches and processes."""

    value: Tensor  # a mean over the batch
    metrics: Mapping[str, Tensor | float] = {}  # scalars to log
    statistics: Mapping[str, Tensor] = {}  # means over the batch, of any shape, for `after_step`


class ParameterGroup:
    """Parameters whose learning rate is the run's times a factor: a number, or a function of the `Clock`."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], learning_rate_factor: float | Callable[[Clock], float] = 1.0
    ) -> None:
        self.parameters = list(parameters)
        self.learning_rate_factor = learning_rate_factor

    def factor_at(self, clock: Clock) -> float:
        return self.learning_rate_factor(clock) if callable(self.learning_rate_factor) else self.learning_rate_factor

    @classmethod
    def by_factor(cls, factors: Iterable[tuple[nn.Parameter, float]]) -> list["ParameterGroup"]:
        """Make one group for each distinct factor. Fewer groups are faster, as each launches its own kernels."""
        grouped: dict[float, list[nn.Parameter]] = {}
        for parameter, factor in factors:
            grouped.setdefault(factor, []).append(parameter)
        return [cls(parameters, factor) for factor, parameters in grouped.items()]


class HeldOut(Protocol):
    """The samples on which a run is evaluated."""

    @property
    def labels(self) -> list[str | None]: ...

    def outputs(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `function` to batches of the samples' normalised pixels. Returns all processes' rows, in order."""


class Objective(nn.Module, ABC):
    """A training method. It owns the networks and the loss; the trainer does the rest, and never looks into a batch."""

    compares_samples = False
    """Whether the loss compares a batch's samples, so that gradient accumulation does not equal a larger batch."""

    needs_labels = False
    """Whether a custom method trains on labels. Only then does it get them, and it is scored on held-out samples."""

    @abstractmethod
    def forward(self, batch: Batch, clock: Clock) -> Loss:
        """Compute the loss of a batch, changing no state. Do all computation here: autocast and DDP wrap only this."""

    @abstractmethod
    def batch_builder(self) -> BatchBuilder:
        """Return a picklable function from samples and a `Draws` to a batch. Its randomness must come from `Draws`."""

    def exports(self) -> dict[str, nn.Module]:
        """The models that a run saves, by subfolder. The one under "" is the main model, which is evaluated."""
        return {}

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Pairs of a trained module and its frozen EMA copy, which the trainer updates and keeps in eval mode."""
        return []

    def parameter_groups(self) -> list[ParameterGroup]:
        """Groups that hold every trained parameter once. Several allow layer-wise decay or a frozen start."""
        return [ParameterGroup([parameter for parameter in self.parameters() if parameter.requires_grad])]

    def watched_layers(self) -> dict[str, nn.Module]:
        """Modules whose gradient norm is logged, as `grad_norm_<name>`."""
        return {}

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        """Update buffers after an optimiser step. Change nothing else: only they are restored if it was skipped.

        `statistics` cover the global batch, however it was split.
        """

    def scores(self, model: nn.Module, held_out: HeldOut) -> Mapping[str, float | Tensor]:
        """Compute the method's own scores of its main export, `model`. Called on every process.

        An accuracy may be a boolean for each held-out sample, which allows a paired test.
        """
        return {}

    def targets_of(self, tokens: Tensor) -> Tensor | None:
        """Turn an encoder's tokens (batch, cells, width) into prediction targets, for the health check."""
        return None

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each image of `batch` with masks (rows, columns) of its context and target patches, for the report."""
        return []

    @property
    def _no_split_modules(self) -> list[str]:
        """The classes of block that Accelerate's FSDP2 shards one by one, in student and EMA alike."""
        return sorted({name for child in self.children() for name in getattr(child, "_no_split_modules", None) or ()})

    def describe(self) -> str:
        """Describe the method in one line, for the run's printed plan."""
        return type(self).__name__


def tune_layers(objective: Objective, settings: TrainingSettings, device_type: str) -> None:
    """Choose how the networks attend, and what they compute again in the backward pass instead of keeping it."""
    if device_type == "cpu":
        use_fast_attention(objective)
    if settings.gradient_checkpointing:
        recompute_activations(objective)
    elif device_type == "cpu" and not settings.compiles:
        recompute_cheap_activations(objective)  # There it costs little beside the matrix products.


def recompute_cheap_activations(network: nn.Module, narrowest: int = 256) -> None:
    """Have wide blocks keep over a third less for the backward pass. It does not go with compiling or checkpointing."""
    for module in network.modules():
        if hasattr(module, "narrowest_to_recompute"):
            vars(module)["narrowest_to_recompute"] = narrowest


def recompute_activations(objective: Objective) -> None:
    """Turn on gradient checkpointing in each of the objective's transformers models."""
    for network in objective.children():
        if getattr(network, "supports_gradient_checkpointing", True):
            if enable := getattr(network, "activation_checkpointing_enable", None):
                enable()
            continue
        for block in network.modules():  # A stock convolutional network has no such switch, but names its blocks.
            if type(block).__name__ in (getattr(network, "_no_split_modules", None) or ()):
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
