"""The seam between whatever is scored and whatever scores it, in a run and in `hf-jepa eval` alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..backbones.encoder import Encoder
from ..training.progress import Scores
from .report.page import Gallery

NOT_HELD_OUT = "The scores are on samples that were trained on. Give --data.eval."


@dataclass(frozen=True, eq=False)
class Subject:
    """A model or a baseline, as an evaluator sees it."""

    name: str  # "encoder" for the model itself; a baseline's key in the results
    encode: Callable[[Tensor, str], Tensor]  # from a batch of images and the name of a pooling to their features
    model: Any = None  # for an evaluator that needs more than features, such as a text tower or a decoder
    prepare: Callable[[Tensor], Tensor] = lambda image: image  # from one decoded image to its part of that batch

    @classmethod
    def of(cls, encoder: Encoder, name: str = "encoder") -> "Subject":
        return cls(name, encoder, encoder.dual, encoder.prepare)


class Measurement(NamedTuple):
    scores: Scores
    draw: Callable[[], list[Gallery]] = list  # pictures for the report; called on the main process alone


@dataclass
class Judgement:
    """What a run's scores amount to. Its evaluators fill it in one after another."""

    step: int
    first: Scores  # of all evaluators, at step 0
    latest: Scores
    verdict: str = ""
    warnings: list[str] = field(default_factory=list)


class Evaluator(ABC):
    """Scores subjects on data that it was given when it was built. In a run, every process makes every call."""

    prefixes: tuple[str, ...] = ()
    """How the names of its scores begin. Scores that no evaluator claims go under `health` in the results."""

    shown: tuple[str, ...] = ()
    """The scores that a run prints after each evaluation."""

    headlines: tuple[str, ...] = ()
    """The first of these that it measures chooses a run's best step, in place of the probes."""

    @abstractmethod
    def measure(self, subject: Subject) -> Measurement: ...

    def describe(self) -> str:
        """What is scored on which samples, for the plan and the report."""
        return ""

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        """Its part of `results.json`, with intervals and protocols, from the scores of each subject by name."""
        return {}

    def judge(self, judgement: Judgement) -> None:  # noqa: B027
        """Add warnings, and replace the verdict if these scores say more than those before them."""

    def compare(self, subjects: Iterable[Subject]) -> dict[str, Any]:
        """The results of a model and its baselines."""
        return self.results({subject.name: self.measure(subject).scores for subject in subjects})


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Two evaluators' results as one, joining the tables that both have, such as `baselines`."""
    both = {key: merged(first[key], value) for key, value in second.items() if isinstance(first.get(key), Mapping)}
    return {**first, **second, **both}
