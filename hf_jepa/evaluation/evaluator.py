"""The interface between a model and the evaluators that score it, both in a run and in `hf-jepa eval`."""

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
    """A model or baseline to evaluate, as a function from images to features."""

    name: str  # "encoder" for the model itself; a baseline's key in the results
    encode: Callable[[Tensor, str], Tensor]  # from a batch of images and the name of a pooling to their features
    model: Any = None  # for an evaluator that needs more than features, such as a text tower or a decoder
    prepare: Callable[[Tensor], Tensor] = lambda image: image  # preprocesses one decoded image for `encode`

    @classmethod
    def of(cls, encoder: Encoder, name: str = "encoder") -> "Subject":
        return cls(name, encoder, encoder.dual, encoder.prepare)


class Measurement(NamedTuple):
    scores: Scores
    draw: Callable[[], list[Gallery]] = list  # pictures for the report; called on the main process alone


@dataclass
class Judgement:
    """The verdict and warnings about a run's scores. The evaluators fill them in one after another."""

    step: int
    first: Scores  # the scores of all evaluators at step 0
    latest: Scores
    verdict: str = ""
    warnings: list[str] = field(default_factory=list)


class Evaluator(ABC):
    """Scores models and baselines on the data that it was built with. In a run, every process must make every call."""

    prefixes: tuple[str, ...] = ()
    """The prefixes of this evaluator's score names. Scores that match no evaluator go under `health` in the results."""

    shown: tuple[str, ...] = ()
    """The scores that a run prints after each evaluation."""

    headlines: tuple[str, ...] = ()
    """Scores that choose a run's best step instead of the probes. The first one that was measured is used."""

    @abstractmethod
    def measure(self, subject: Subject) -> Measurement: ...

    def describe(self) -> str:
        """Say what is scored on which samples, for the printed plan and the report."""
        return ""

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        """Build this evaluator's part of `results.json`, with intervals and protocols, from each subject's scores."""
        return {}

    def judge(self, judgement: Judgement) -> None:  # noqa: B027
        """Add warnings, and replace the verdict if this evaluator's scores are more informative than earlier ones."""

    def compare(self, subjects: Iterable[Subject]) -> dict[str, Any]:
        """Measure a model and its baselines, and return their results."""
        return self.results({subject.name: self.measure(subject).scores for subject in subjects})


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two evaluators' results, including the nested tables that both have, such as `baselines`."""
    both = {key: merged(first[key], value) for key, value in second.items() if isinstance(first.get(key), Mapping)}
    return {**first, **second, **both}
