"""The seam between the trainer and a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from ..data.loading import Batch, BatchBuilder


class Clock(NamedTuple):
    step: int  # the optimiser step being taken, from 1
    max_steps: int


class Loss(NamedTuple):
    """What one pass gives. The trainer averages each part over micro-batches and processes."""

    value: Tensor  # a mean over the batch
    metrics: Mapping[str, Tensor | float] = {}  # scalars to log
    statistics: Mapping[str, Tensor] = {}  # means over the batch, of any shape, for `after_step`


class ParameterGroup:
    """Parameters whose learning rate is the run's times a number, or times a function of the clock."""

    def __init__(
        self, parameters: Iterable[nn.Parameter], learning_rate_factor: float | Callable[[Clock], float] = 1.0
    ) -> None:
        self.parameters = list(parameters)
        self.learning_rate_factor = learning_rate_factor

    def factor_at(self, clock: Clock) -> float:
        return self.learning_rate_factor(clock) if callable(self.learning_rate_factor) else self.learning_rate_factor

    @classmethod
    def by_factor(cls, factors: Iterable[tuple[nn.Parameter, float]]) -> list["ParameterGroup"]:
        """As few groups as can be, because an optimiser's kernels are launched for each."""
        grouped: dict[float, list[nn.Parameter]] = {}
        for parameter, factor in factors:
            grouped.setdefault(factor, []).append(parameter)
        return [cls(parameters, factor) for factor, parameters in grouped.items()]


class HeldOut(Protocol):
    """The samples on which a run is scored."""

    @property
    def labels(self) -> list[str | None]: ...

    def outputs(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The rows that `function` gives for batches of their normalised pixels, from all processes, in order."""


class Objective(nn.Module, ABC):
    """A training method. It owns every network; the trainer does the rest and never looks into a batch."""

    compares_samples = False
    """Whether the loss compares a batch's samples with each other, so that accumulation is no larger batch."""

    needs_labels = False
    """For a method of the user's own. A run shows it labels only if so, and then scores it on samples held out."""

    @abstractmethod
    def forward(self, batch: Batch, clock: Clock) -> Loss:
        """All computation belongs here, because autocast and DDP wrap only this. It must change no state."""

    @abstractmethod
    def batch_builder(self) -> BatchBuilder:
        """A picklable function from samples to a batch. It takes its randomness from the draws it is handed."""

    def exports(self) -> dict[str, nn.Module]:
        """The models that a run saves, by subfolder. The one under "" is the main one, which is scored."""
        return {}

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each trained module with the frozen copy that averages its parameters, and runs in evaluation mode."""
        return []

    def parameter_groups(self) -> list[ParameterGroup]:
        """Every trained parameter, once. Several groups allow layer decay or a frozen start."""
        return [ParameterGroup([parameter for parameter in self.parameters() if parameter.requires_grad])]

    def watched_layers(self) -> dict[str, nn.Module]:
        """Modules whose gradient norm is logged, as `grad_norm_<name>`."""
        return {}

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        """Update buffers, and nothing else: the trainer puts them back if the step was skipped.

        `statistics` cover the global batch, however it was split.
        """

    def scores(self, model: nn.Module, held_out: HeldOut) -> dict[str, float]:
        """The method's own scores of its main export, `model`, beside the probes. Called on every process."""
        return {}

    def targets_of(self, tokens: Tensor) -> Tensor | None:
        """What would be predicted, given an encoder's tokens (batch, cells, width). For the health check."""
        return None

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For the report: each image, with masks (rows, columns) of the patches seen and of those predicted."""
        return []

    @property
    def _no_split_modules(self) -> list[str]:
        """The classes of block that Accelerate's FSDP2 shards one by one, in student and EMA alike."""
        return sorted({name for child in self.children() for name in getattr(child, "_no_split_modules", None) or ()})

    def describe(self) -> str:
        """One line for the plan."""
        return type(self).__name__


def recompute_activations(objective: Objective) -> None:
    """In those of its networks that can, as the models of transformers do."""
    for network in objective.children():
        if enable := getattr(network, "activation_checkpointing_enable", None):
            enable()
