"""The interface between a model and the evaluators that score it, both in a run and in `hf-jepa eval`."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..pretrained.encoder import Encoder
from ..training.progress import Scores
from .comparison import Comparison, compare
from .report.page import Gallery

PerQuery = Mapping[str, np.ndarray]  # by a score's name: a byte for each query, higher being better

NOT_HELD_OUT = "The scores are on samples that were trained on. Give --data.eval."


def per_query_as_text(per_query: PerQuery) -> dict[str, str]:
    """Write the results in hexadecimal, so that a checkpoint's JSON can keep them for a resumed run's paired tests."""
    return {name: each.tobytes().hex() for name, each in per_query.items()}


def per_query_from_text(texts: Mapping[str, str]) -> PerQuery:
    return {name: np.frombuffer(bytes.fromhex(text), np.uint8) for name, text in texts.items()}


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


@dataclass
class Stopwatch:
    """Wraps a `Subject.encode`, and keeps the time for each image in its fastest batch."""

    encode: Callable[[Tensor, str], Tensor]
    seconds: float = math.inf

    def __call__(self, images: Tensor, pooling: str) -> Tensor:
        started = time.perf_counter()
        features = self.encode(images, pooling)
        features.flatten()[:1].cpu()  # which waits for a GPU
        self.seconds = min(self.seconds, (time.perf_counter() - started) / len(images))
        return features

    @property
    def milliseconds(self) -> float:
        return float(f"{1000 * self.seconds:.3g}")


class Measurement(NamedTuple):
    scores: Scores
    draw: Callable[[], list[Gallery]] = list  # pictures for the report; called on the main process alone
    per_query: PerQuery = {}  # for paired tests


@dataclass
class Judgement:
    """The verdict and warnings about a run's scores. The evaluators fill them in one after another."""

    step: int
    first: Scores  # the scores of all evaluators at step 0
    latest: Scores
    first_per_query: PerQuery
    per_query: PerQuery
    evaluators: Sequence["Evaluator"] = ()
    verdict: str = ""
    warnings: list[str] = field(default_factory=list)

    def against_first(self, name: str) -> Comparison:
        """Compare the latest score of this name with that at step 0."""
        return self._compare(name, self.first[name], self.first_per_query.get(name))

    def against(self, name: str, other: str) -> Comparison:
        """Compare two of the latest scores, such as `knn` and `knn_pixels`."""
        return self._compare(name, self.latest[other], self.per_query[other])

    def _compare(self, name: str, other: float, others_per_query: np.ndarray | None) -> Comparison:
        is_cross_validated = any(evaluator.is_cross_validated for evaluator in self.evaluators)
        groups = next((evaluator.groups for evaluator in self.evaluators if name in evaluator.shown), None)
        return compare(self.latest[name], other, self.per_query[name], others_per_query, is_cross_validated, groups)


class Evaluator(ABC):
    """Scores models and baselines on the data that it was built with. In a run, every process must make every call."""

    prefixes: tuple[str, ...] = ()
    """The prefixes of this evaluator's score names. Scores that match no evaluator go under `health` in the results."""

    shown: tuple[str, ...] = ()
    """The scores that a run prints after each evaluation."""

    headlines: tuple[str, ...] = ()
    """Scores that choose a run's best step instead of the probes. The first one that was measured is used."""

    is_cross_validated = False
    """Whether its queries are scored against each other, which calls for a stricter paired test."""

    groups: np.ndarray | None = None
    """The group of each query, if they have any. Intervals and paired tests count groups."""

    @abstractmethod
    def measure(self, subject: Subject) -> Measurement: ...

    def describe(self) -> str:
        """Say what is scored on which samples, for the printed plan and the report."""
        return ""

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        """Build this evaluator's part of `results.json`, with intervals and protocols, from each subject's scores."""
        return {}

    def recalls(self, per_query: PerQuery) -> dict[str, dict[str, float]]:
        """Each class's recall, for each of this evaluator's accuracies."""
        return {}

    def paired_test(self, name: str, ours: Measurement, theirs: Measurement) -> dict[str, Any]:
        scores, per_query = (ours.scores[name], theirs.scores[name]), (ours.per_query[name], theirs.per_query[name])
        return compare(*scores, *per_query, self.is_cross_validated, self.groups).to_json()

    def judge(self, judgement: Judgement) -> None:  # noqa: B027
        """Add warnings, and replace the verdict if this evaluator's scores are more informative than earlier ones."""

    def compare(self, subjects: Iterable[Subject]) -> dict[str, Any]:
        """Measure a model and its baselines. Return their results, with a paired test against each baseline."""
        return self.compare_measured({subject.name: self.measure(subject) for subject in subjects})

    def compare_measured(self, by_subject: Mapping[str, Measurement]) -> dict[str, Any]:
        measured = dict(by_subject)
        results, ours = self.results({name: each.scores for name, each in measured.items()}), measured.pop("encoder")
        results["comparisons"] = {
            baseline: {name: self.paired_test(name, ours, theirs) for name in ours.per_query}
            for baseline, theirs in measured.items()
        }
        return results | ({"recall": recalls} if (recalls := self.recalls(ours.per_query)) else {})


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two evaluators' results, including the nested tables that both have, such as `baselines`."""
    both = {key: merged(first[key], value) for key, value in second.items() if isinstance(first.get(key), Mapping)}
    return {**first, **second, **both}
