"""The interface between a model and the evaluators that score it, and the results that they give together."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..pretrained.encoder import Encoder
from ..training.progress import Scores
from .comparison import Comparison, compare
from .report.page import Gallery

PerQuery = Mapping[str, np.ndarray]  # by a score's name: a byte for each query, higher being better

SELECTION = "selection_score"  # by which a run's best step is chosen
NOT_HELD_OUT = "The scores are on samples that were trained on. Give --data.eval."
MODEL = "models/"  # before the name of another pretrained model, among the subjects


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
    facts: dict[str, Any] = {}  # what else the results say of the subject, such as its size and speed

    @classmethod
    def joined(cls, parts: Sequence["Measurement"]) -> "Measurement":
        """All that several evaluators have measured of one subject."""
        return cls(
            {name: score for part in parts for name, score in part.scores.items()},
            lambda: [gallery for part in parts for gallery in part.draw()],
            {name: each for part in parts for name, each in part.per_query.items()},
            reduce(merged, (part.facts for part in parts), {}),
        )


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

    pixels: Measurement | None = None
    """What it measures of raw pixels in a run, which never changes."""

    warnings: Sequence[str] = ()
    """What is wrong with its samples."""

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

    def judge(self, results: "Results") -> None:  # noqa: B027
        """Add warnings, and replace the verdict if this evaluator's scores are more informative than earlier ones."""


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two evaluators' results, including the nested tables that both have, such as `baselines`."""
    both = {key: merged(first[key], value) for key, value in second.items() if isinstance(first.get(key), Mapping)}
    return {**first, **second, **both}


@dataclass
class Results:
    """`measured` has the model as "encoder", and each baseline by its name. Evaluators fill in the verdict."""

    evaluators: Sequence[Evaluator]
    measured: dict[str, Measurement]
    step: int = 0  # of a run
    verdict: str = ""
    warnings: list[str] = field(default_factory=list)

    @property
    def latest(self) -> Scores:
        return self.measured["encoder"].scores

    @property
    def start(self) -> str:
        """The name of the baseline that is a run's step 0."""
        return "start" if "start" in self.measured else "untrained"

    @property
    def first(self) -> Scores:
        return self.measured[self.start].scores

    @property
    def health(self) -> Scores:
        """The model's scores that no evaluator reports under a heading of its own."""
        claimed = (SELECTION, *(prefix for evaluator in self.evaluators for prefix in evaluator.prefixes))
        return {name: score for name, score in self.latest.items() if not name.startswith(claimed)}

    def add(self, evaluator: Evaluator, measured: Mapping[str, Measurement]) -> None:
        self.evaluators = [*self.evaluators, evaluator]
        self.warnings += evaluator.warnings
        for name, new in measured.items():
            self.measured[name] = Measurement.joined([self.measured.get(name, Measurement({})), new])

    def against(self, baseline: str, name: str, their_name: str | None = None) -> Comparison:
        """Test the model's score `name` against a baseline's, or against its score `their_name`."""
        ours, theirs, their_name = self.measured["encoder"], self.measured[baseline], their_name or name
        owner = next((evaluator for evaluator in self.evaluators if name in evaluator.shown), None)
        return compare(
            ours.scores[name],
            theirs.scores[their_name],
            ours.per_query[name],
            theirs.per_query.get(their_name),
            bool(owner and owner.is_cross_validated),
            owner.groups if owner else None,
        )

    def against_first(self, name: str) -> Comparison:
        return self.against(self.start, name)

    def to_json(self) -> dict[str, Any]:
        """Lay out the scores with their intervals, protocols, paired tests, recalls and warnings."""
        baselines, scores = dict(self.measured), {name: each.scores for name, each in self.measured.items()}
        ours = baselines.pop("encoder")
        tests = {
            baseline: {name: self.against(baseline, name).to_json() for name in ours.per_query if name in theirs.scores}
            for baseline, theirs in baselines.items()
        }
        additions = {
            "baselines": {name: theirs.facts for name, theirs in baselines.items() if theirs.facts},
            "comparisons": {baseline: own for baseline, own in tests.items() if own},
            "recall": reduce(merged, (evaluator.recalls(ours.per_query) for evaluator in self.evaluators)),
            "verdict": self.verdict,
        }
        parts = [evaluator.results(scores) for evaluator in self.evaluators]
        parts += [ours.facts, {key: value for key, value in additions.items() if value}, {"warnings": self.warnings}]
        results = reduce(merged, parts)
        for by_subject in (results, results.get("intervals", {})):
            _gather_models(by_subject.get("baselines", {}))
        _gather_models(results.get("comparisons", {}))
        return results


def _gather_models(by_subject: dict[str, Any]) -> None:
    for name in [name for name in by_subject if name.startswith(MODEL)]:
        by_subject.setdefault("models", {})[name.removeprefix(MODEL)] = by_subject.pop(name)
