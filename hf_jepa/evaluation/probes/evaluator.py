"""The evaluator that fits probes to a subject's features."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from ...common.console import say
from ...training.progress import Scores
from ..baselines import Baseline, Splits
from ..evaluator import NOT_HELD_OUT, Evaluator, Judgement, Measurement, Subject, merged
from ..features.eval_subset import EvalSubset
from ..features.labelled_features import (
    MAX_CROSS_VALIDATED,
    LabelledFeatures,
    count_repeats,
    for_validation,
    stratified_mask,
)
from ..features.pixels import pixel_baseline
from ..metrics import METRICS
from ..report.confusion import confusion_matrix
from ..report.page import Gallery
from ..report.tables import scores_with_intervals
from . import DEFAULT_PROBES
from .knn import KnnProbe
from .probe import Probe, probes_named
from .verdict import decline_warnings, probe_verdict

SECONDS_IN_SILENCE = 5
VALIDATION = "selection_"  # before a probe's name: its score on training samples, where the queries are a test split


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
        self.metric = METRICS[train.label_type]

    def measure(self, subject: Subject) -> Measurement:
        return self.score(subject, *self.data.train_and_test(subject))

    def measure_variant(self, subject: Subject, splits: Splits, is_centered: bool) -> Measurement:
        """Score one way of taking a baseline's features. If they are centred, skip the probes that ignore that."""
        return self.score(subject, *splits, is_centered, quiet=True)

    def score(
        self,
        subject: Subject,
        train: LabelledFeatures,
        test: LabelledFeatures | None,
        is_centered: bool = False,
        quiet: bool = False,
    ) -> Measurement:
        scores: Scores = {}
        per_query, labels = {}, (train if test is None else test).labels
        for name, probe in self.probes.items():
            if is_centered and (probe.ignores_centering or not probe.is_pooled):
                continue
            if not (probe.quick or quiet):
                say(f"Fitting the {name} probe ({subject.name}, {len(train):,} images)")
            predictions = probe.cross_predict(train) if test is None else probe.predict(train, test)
            scores |= self.metric.scores(name, predictions, labels)
            per_query[name] = self.metric.per_query(predictions, labels)
        return Measurement(scores, per_query=per_query)

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        train, test = self.data.sizes
        protocols = {
            name: self.data.protocol(probe.protocol(), probe.is_pooled)
            + f"; {probe.cross_validation}" * self.is_cross_validated
            for name, probe in self.probes.items()
        }
        counts = {"train_images": train, "test_images": test, "repeated_test_images": self.repeats}
        return (
            self._with_intervals(scores)
            | {"protocols": protocols, "is_cross_validated": self.is_cross_validated}
            | counts
        )

    def _with_intervals(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return scores_with_intervals(scores, list(self.probes), self.data.sizes[1]) | {"metric": self.metric.name}

    def compare_with(self, subjects: list[Subject], baselines: Sequence[Baseline]) -> dict[str, Any]:
        """Like `compare`, with other models too. The first of `subjects` is ours."""
        measured = {subject.name: self.measure(subject) for subject in subjects}
        results = self.compare_measured(measured)
        for baseline in baselines:
            say(f"Fitting the probes to {baseline.saved.name}, at each pooling, centring and resolution")
            scores = baseline.score(self.data.train_and_test, self.measure_variant)
            results = merged(results, scores.results(list(self.probes), measured["encoder"], self.is_cross_validated))
        return results

    def compare_with_few_labels(
        self, subjects: list[Subject], per_class: float, baselines: Sequence[Baseline] = ()
    ) -> dict[str, Any]:
        """Like `compare`, with only `per_class` training samples of each class, or that fraction if it is below 1."""

        def few(subject: Subject) -> Splits:
            train, test = self.data.train_and_test(subject)
            return train.take(np.flatnonzero(stratified_mask(train.strata, per_class))), test

        measured = {subject.name: self.score(subject, *few(subject)) for subject in subjects}
        results = self._with_intervals({name: each.scores for name, each in measured.items()})
        for baseline in baselines:
            scores = baseline.score(few, self.measure_variant)
            results = merged(results, scores.results(list(self.probes), measured["encoder"], False))
        return results | {"train_images": len(few(subjects[0])[0])}


class RunProbes(Probes):
    """The probes during a run, which also choose its best step and give its verdict."""

    data: EvalSubset

    def __init__(self, subset: EvalSubset, queries_are_test: bool, trains_on_labels: bool, is_classifier: bool) -> None:
        pixels = pixel_baseline(subset.reader.image_size)
        super().__init__(subset, probes_named(DEFAULT_PROBES, True, subset.targets.label_type), pixels)
        self.queries_are_test = queries_are_test and (subset.has_held_out or subset.has_only_held_out_labels)
        self.prefixes += (VALIDATION,)
        self.trains_on_labels, self.is_classifier = trains_on_labels, is_classifier
        if subset.probe_seconds() > SECONDS_IN_SILENCE:
            say(f"Fitting the probes to the raw pixels of {subset.describe()}.")
        self.pixel_scores, _, self.pixel_hits = self.score(pixels, *subset.train_and_test(pixels))

    def describe(self) -> str:
        return f"{f'{self.metric.title}, ' * self.is_classifier}kNN and a linear probe, on {self.data.describe()}"

    def measure(self, subject: Subject) -> Measurement:
        splits = self.data.train_and_test(subject)
        scores, _, hits = self.measure_variant(subject, splits, False)
        names = (VALIDATION * self.queries_are_test + probe for probe in self.probes)
        choosing = [scores[name] for name in names if name in scores]
        return Measurement(
            scores
            | {f"{name}_pixels": score for name, score in self.pixel_scores.items()}
            | ({"selection_score": sum(choosing) / len(choosing)} if choosing else {}),
            partial(self._draw, *splits),
            {**hits, **{f"{name}_pixels": each for name, each in self.pixel_hits.items()}},
        )

    def measure_variant(self, subject: Subject, splits: Splits, is_centered: bool) -> Measurement:
        """If the queries are a test split, also score the bank alone: choosing by the test would spoil its score."""
        measured, bank = self.score(subject, *splits, is_centered), splits[0]
        if not self.queries_are_test or self.data.has_only_held_out_labels:
            return measured
        held_out = for_validation(bank.strata)
        is_few = 1 < len(bank) <= MAX_CROSS_VALIDATED
        parts = (bank, None) if is_few else (bank.take(~held_out), bank.take(held_out) if held_out.any() else bank)
        validated = self.score(subject, parts[0], parts[1], is_centered).scores
        return measured._replace(scores=measured.scores | {VALIDATION + name: each for name, each in validated.items()})

    def _draw(self, train: LabelledFeatures, test: LabelledFeatures | None) -> list[Gallery]:
        if train.label_type != "multiclass":
            return []
        predicted = KnnProbe().cross_predict(train) if test is None else KnnProbe().predict(train, test)
        return [confusion_matrix((test or train).labels, predicted, self.data.targets.names)]

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return super().results({**scores, "pixels": self.pixel_scores}) | {"image_size": self.data.reader.image_size}

    def judge(self, judgement: Judgement) -> None:
        judgement.warnings += [NOT_HELD_OUT] * (self.trains_on_labels and not self.data.has_held_out)
        judgement.verdict = probe_verdict(judgement, self.metric)
        judgement.warnings += decline_warnings(judgement, self.metric)
