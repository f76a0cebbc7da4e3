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

SECONDS_IN_SILENCE = 5


class ProbeData(Protocol):
    """Labelled samples: a run's `EvalSubset`, or the `StoredSplits` of `hf-jepa eval`."""

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of training samples and of test samples."""

    def train_and_test(self, subject: Subject) -> tuple[LabelledFeatures, LabelledFeatures | None]:
        """Return the features to fit and to score. With no test samples, the training ones are cross-validated."""

    def protocol(self, method: str, is_pooled: bool) -> str:
        """Describe a probe's `method` together with how these features were extracted."""


class Probes(Evaluator):
    """Fits and scores probes. `pixels` is the raw-pixel baseline, which also finds duplicates of training images."""

    def __init__(self, data: ProbeData, probes: Mapping[str, Probe], pixels: Subject) -> None:
        self.data, self.probes = data, probes
        self.prefixes = self.shown = tuple(probes)
        train, test = data.train_and_test(pixels)
        self.repeats, self.is_cross_validated = count_repeats(train, test), test is None

    def measure(self, subject: Subject) -> Measurement:
        return self.score(subject, *self.data.train_and_test(subject))

    def score(self, subject: Subject, train: LabelledFeatures, test: LabelledFeatures | None) -> Measurement:
        hits = {}
        for name, probe in self.probes.items():
            if not probe.quick:
                say(f"Fitting the {name} probe ({subject.name}, {len(train):,} images)")
            hits[name] = (
                probe.cross_predict(train) == train.labels
                if test is None
                else probe.predict(train, test) == test.labels
            )
        return Measurement({name: float(each.mean()) for name, each in hits.items()}, per_query=hits)

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        train, test = self.data.sizes
        accuracies = {subject: {name: own[name] for name in self.probes} for subject, own in scores.items()}
        protocols = {
            name: self.data.protocol(probe.protocol(), probe.is_pooled)
            + f"; {probe.cross_validation}" * self.is_cross_validated
            for name, probe in self.probes.items()
        }
        counts = {"train_images": train, "test_images": test, "repeated_test_images": self.repeats}
        return (
            scores_with_intervals(accuracies, test)
            | {"protocols": protocols, "is_cross_validated": self.is_cross_validated}
            | counts
        )

    def compare_with_few_labels(self, subjects: list[Subject], per_class: float) -> dict[str, Any]:
        """Like `compare`, with only `per_class` training samples of each class, or that fraction if it is below 1."""
        scores = {}
        for subject in subjects:
            train, test = self.data.train_and_test(subject)
            train = train.take(np.flatnonzero(stratified_mask(train.labels, per_class)))
            scores[subject.name] = self.score(subject, train, test).scores
        return scores_with_intervals(scores, self.data.sizes[1]) | {"train_images": len(train)}


class RunProbes(Probes):
    """The probes during a run, which also choose its best step and give its verdict."""

    data: EvalSubset

    def __init__(self, subset: EvalSubset, queries_are_test: bool, trains_on_labels: bool, is_classifier: bool) -> None:
        pixels = pixel_baseline(subset.reader.image_size)
        super().__init__(subset, probes_named(DEFAULT_PROBES, quick=True), pixels)
        self.queries_are_test = queries_are_test and (subset.has_held_out or subset.has_only_held_out_labels)
        self.trains_on_labels, self.is_classifier = trains_on_labels, is_classifier
        if subset.probe_seconds() > SECONDS_IN_SILENCE:
            say(f"Fitting the probes to the raw pixels of {subset.describe()}.")
        self.pixel_scores, _, self.pixel_hits = super().measure(pixels)

    def describe(self) -> str:
        return f"{'accuracy, ' * self.is_classifier}kNN and a linear probe, on {self.data.describe()}"

    def measure(self, subject: Subject) -> Measurement:
        scores, _, hits = super().measure(subject)
        return Measurement(
            scores
            | {f"{name}_pixels": score for name, score in self.pixel_scores.items()}
            | self._selection(subject, scores),
            per_query={**hits, **{f"{name}_pixels": each for name, each in self.pixel_hits.items()}},
        )

    def _selection(self, subject: Subject, scores: Scores) -> Scores:
        """Score the step for the choice of the best one. A test split has no say, or its own score would be spoiled."""
        if self.queries_are_test:
            if self.data.has_only_held_out_labels:
                return {}
            bank, _ = self.data.train_and_test(subject)
            held_out = for_validation(bank.labels)
            scores = self.score(subject, bank.take(~held_out), bank.take(held_out) if held_out.any() else bank).scores
        return {"selection_score": sum(scores.values()) / len(scores)}

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return super().results({**scores, "pixels": self.pixel_scores}) | {"image_size": self.data.reader.image_size}

    def judge(self, judgement: Judgement) -> None:
        judgement.warnings += [NOT_HELD_OUT] * (self.trains_on_labels and not self.data.has_held_out)
        judgement.verdict = probe_verdict(judgement)
        judgement.warnings += regression_warnings(judgement)
