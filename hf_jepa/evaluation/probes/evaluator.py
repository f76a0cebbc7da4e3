"""The evaluator that fits probes to a subject's features."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ...common.console import say
from ...training.progress import Scores
from ..evaluator import NOT_HELD_OUT, Evaluator, Judgement, Measurement, Subject
from ..features.eval_subset import EvalSubset
from ..features.labelled_features import LabelledFeatures, count_repeats, for_validation, stratified_mask
from ..features.pixels import pixel_baseline
from ..report.tables import scores_with_intervals
from . import DEFAULT_PROBES
from .probe import Probe, probes_named
from .verdict import probe_verdict, regression_warnings


class ProbeData(Protocol):
    """Labelled samples: a run's `EvalSubset`, or the `StoredSplits` of `hf-jepa eval`."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of training samples and of test samples."""

    def train_and_test(self, subject: Subject) -> tuple[LabelledFeatures, LabelledFeatures]: ...

    def protocol(self, method: str, is_pooled: bool) -> str:
        """Describe a probe's `method` together with how these features were extracted."""


class Probes(Evaluator):
    """Fits and scores probes. `pixels` is the raw-pixel baseline, which also finds duplicates of training images."""

    def __init__(self, data: ProbeData, probes: Mapping[str, Probe], pixels: Subject) -> None:
        self.data, self.probes = data, probes
        self.prefixes = self.shown = tuple(probes)
        self.repeats = count_repeats(*data.train_and_test(pixels))

    def measure(self, subject: Subject) -> Measurement:
        return Measurement(self.score(subject, *self.data.train_and_test(subject)))

    def score(self, subject: Subject, train: LabelledFeatures, test: LabelledFeatures) -> Scores:
        scores = {}
        for name, probe in self.probes.items():
            if not probe.quick:
                say(f"Fitting the {name} probe ({subject.name}, {len(train):,} images)")
            scores[name] = probe.accuracy(train, test)
        return scores

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        train, test = self.data.sizes
        accuracies = {subject: {name: own[name] for name in self.probes} for subject, own in scores.items()}
        protocols = {name: self.data.protocol(probe.protocol(), probe.is_pooled) for name, probe in self.probes.items()}
        counts = {"train_images": train, "test_images": test, "repeated_test_images": self.repeats}
        return scores_with_intervals(accuracies, test) | {"protocols": protocols} | counts

    def compare_with_few_labels(self, subjects: list[Subject], per_class: float) -> dict[str, Any]:
        """Like `compare`, with only `per_class` training samples of each class, or that fraction if it is below 1."""
        scores = {}
        for subject in subjects:
            train, test = self.data.train_and_test(subject)
            train = train.take(np.flatnonzero(stratified_mask(train.labels, per_class)))
            scores[subject.name] = self.score(subject, train, test)
        return scores_with_intervals(scores, len(test)) | {"train_images": len(train)}


class RunProbes(Probes):
    """The probes during a run, which also choose its best step and give its verdict."""

    data: EvalSubset

    def __init__(self, subset: EvalSubset, queries_are_test: bool, trains_on_labels: bool, is_classifier: bool) -> None:
        pixels = pixel_baseline(subset.reader.image_size)
        super().__init__(subset, probes_named(DEFAULT_PROBES, quick=True), pixels)
        self.queries_are_test = queries_are_test and subset.has_held_out
        self.trains_on_labels, self.is_classifier = trains_on_labels, is_classifier
        self.pixel_scores = super().measure(pixels).scores

    def describe(self) -> str:
        return f"{'accuracy, ' * self.is_classifier}kNN and a linear probe, on {self.data.describe()}"

    def measure(self, subject: Subject) -> Measurement:
        scores = for_choosing = super().measure(subject).scores
        if self.queries_are_test:  # Choosing the best step by a test split would spoil that split's score.
            bank, _ = self.data.train_and_test(subject)
            held_out = for_validation(bank.labels)
            for_choosing = self.score(subject, bank.take(~held_out), bank.take(held_out) if held_out.any() else bank)
        baselines = {f"{name}_pixels": score for name, score in self.pixel_scores.items()}
        return Measurement(scores | baselines | {"selection_score": sum(for_choosing.values()) / len(for_choosing)})

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return super().results({**scores, "pixels": self.pixel_scores}) | {"image_size": self.data.reader.image_size}

    def judge(self, judgement: Judgement) -> None:
        first, latest, queries = judgement.first, judgement.latest, self.data.queries
        judgement.warnings += [NOT_HELD_OUT] * (self.trains_on_labels and not self.data.has_held_out)
        judgement.verdict = probe_verdict(first, latest, queries, is_healthy=not judgement.warnings)
        judgement.warnings += regression_warnings(first, latest, queries)
