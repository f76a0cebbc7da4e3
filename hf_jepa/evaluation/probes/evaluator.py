"""The evaluator that fits probes to a subject's features."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from ...common.console import say
from ...training.progress import Scores
from ..baselines import VALIDATION, Baseline, BaselineScores, Splits, chosen_variant
from ..evaluator import NOT_HELD_OUT, Evaluator, Judgement, Measurement, PerQuery, Subject, merged, per_query_as_text
from ..features.eval_subset import EvalSubset
from ..features.labelled_features import (
    LabelledFeatures,
    Queries,
    stratified_mask,
)
from ..metrics import METRICS, Accuracy, recalls
from ..report.confusion import confusion_matrix
from ..report.page import Gallery
from ..report.tables import scores_with_intervals
from . import DEFAULT_PROBES
from .knn import KnnProbe
from .probe import Probe, probes_named
from .verdict import decline_warnings, probe_verdict

SECONDS_IN_SILENCE = 5


class ProbeData(Protocol):
    """Labelled samples: a run's `EvalSubset`, or the `StoredSplits` of `hf-jepa eval`."""

    leaks: int  # test samples that share a group with a training sample

    @property
    def queries(self) -> Queries: ...

    @property
    def sizes(self) -> tuple[int, int]:
        """The number of training samples and of test samples."""

    def train_and_test(self, subject: Subject) -> tuple[LabelledFeatures, LabelledFeatures | None]:
        """Return the features to fit and to score. With no test samples, the training ones are cross-validated."""

    def protocol(self, method: str, is_pooled: bool) -> str:
        """Describe a probe's `method` together with how these features were extracted."""


class Probes(Evaluator):
    """Fits and scores probes."""

    def __init__(self, data: ProbeData, probes: Mapping[str, Probe], queries_are_test: bool = True) -> None:
        self.data, self.probes = data, probes
        self.prefixes = self.shown = tuple(probes)
        self.groups, self.is_cross_validated = data.queries.groups, data.queries.are_cross_validated
        self.queries_are_test = queries_are_test
        self.metric = METRICS[next(iter(probes.values())).label_type]

    def measure(self, subject: Subject) -> Measurement:
        return self.score(subject, *self.data.train_and_test(subject), is_quiet=False)

    def measure_variant(self, subject: Subject, splits: Splits, is_centered: bool) -> Measurement:
        """Score one form of a model's features. If they are centred, skip the probes that ignore that.

        If the queries are a test split, also score the training samples alone, by which a form is then chosen.
        """
        probes = {name: probe for name, probe in self.probes.items() if not is_centered or not probe.ignores_centering}
        measured, bank = self.score(subject, *splits, probes), splits[0]
        if not self.queries_are_test or splits[1] is None:
            return measured
        pooled = {name: probe for name, probe in probes.items() if probe.is_pooled}
        validated = self.score(subject, *bank.for_choosing(), pooled).scores
        return measured._replace(scores=measured.scores | {VALIDATION + name: each for name, each in validated.items()})

    def score(
        self,
        subject: Subject,
        train: LabelledFeatures,
        test: LabelledFeatures | None,
        probes: Mapping[str, Probe] | None = None,
        is_quiet: bool = True,
    ) -> Measurement:
        scores: Scores = {}
        per_query, scored = {}, train if test is None else test
        for name, probe in (self.probes if probes is None else probes).items():
            if not is_quiet:
                say(f"Fitting the {name} probe ({subject.name}, {len(train):,} images)")
            predictions = probe.cross_predict(train) if test is None else probe.predict(train, test)
            scores |= self.metric.scores(
                name, predictions, scored.labels, scored.groups, is_cross_validated=test is None
            )
            per_query[name] = self.metric.per_query(predictions, scored.labels)
        return Measurement(scores, per_query=per_query)

    def recalls(self, per_query: PerQuery) -> dict[str, dict[str, float]]:
        if not isinstance(self.metric, Accuracy):
            return {}
        return {name: recalls(per_query[name], self.data.queries.labels) for name in self.probes}

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        train, test = self.data.sizes
        protocols = {name: self.data.protocol(probe.protocol(), probe.is_pooled) for name, probe in self.probes.items()}
        if self.is_cross_validated:
            protocols = {name: f"{protocols[name]}; {probe.cross_validation}" for name, probe in self.probes.items()}
        counts = {"train_images": train, "test_images": test, "test_groups": self.data.queries.group_count}
        facts = {"protocols": protocols, "is_cross_validated": self.is_cross_validated}
        return self._with_intervals(scores) | facts | counts | {"repeated_test_images": self.data.leaks}

    def _with_intervals(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return scores_with_intervals(scores, list(self.probes), self.data.sizes[1]) | {"metric": self.metric.name}

    def compare_with(
        self, subjects: list[Subject], models: Sequence[Baseline], shots: Mapping[str, float]
    ) -> dict[str, Any]:
        """Like `compare`. If there are `models`, the first is the encoder, and each is scored in its chosen form.

        `shots` are numbers of training samples for each class, or shares if they are below 1.
        """
        scored = []
        for model in models:
            say(f"Fitting the probes to {model.saved.name}, at each pooling, centring and resolution")
            found = model.score(self.data.train_and_test, self.measure_variant)
            scored.append(found._replace(variants=[chosen_variant(found.variants)]))
        results = self._compared(scored, {subject.name: self.measure(subject) for subject in subjects})
        for name, per_class in shots.items():
            few, with_few = partial(self._few, per_class), []
            for model, own in zip(models, scored, strict=True):
                subject, splits = model.splits_of(own.variants[0], few)
                scores, _, hits = self.score(subject, *splits)
                with_few.append(
                    own._replace(variants=[own.variants[0]._replace(scores=scores, hits=per_query_as_text(hits))])
                )
            measured = {subject.name: self.score(subject, *few(subject), is_quiet=False) for subject in subjects}
            own_results = self._compared(with_few, measured) | {"train_images": len(few(subjects[0])[0])}
            results.setdefault("low_shot", {})[name] = own_results
        return results

    def _few(self, per_class: float, subject: Subject) -> Splits:
        train, test = self.data.train_and_test(subject)
        return train.take(np.flatnonzero(stratified_mask(train.strata, per_class))), test

    def _compared(self, models: Sequence[BaselineScores], measured: dict[str, Measurement]) -> dict[str, Any]:
        if not models:
            return self.compare_measured(measured)
        [form] = models[0].variants
        results = self.compare_measured({"encoder": form.measurement(), **measured})
        for other in models[1:]:
            results = merged(results, other.results(self, form.measurement()))
        cost = {"parameters": models[0].parameters, "milliseconds": form.milliseconds, "image_size": form.image_size}
        return results | cost | {"methods": dict.fromkeys(self.probes, form.method())}


class RunProbes(Probes):
    """The probes during a run, which also choose its best step and give its verdict."""

    data: EvalSubset

    def __init__(self, subset: EvalSubset, queries_are_test: bool, trains_on_labels: bool, is_classifier: bool) -> None:
        is_test = queries_are_test and (subset.has_held_out or subset.has_only_held_out_labels)
        self.may_choose = not (is_test and subset.has_only_held_out_labels)  # Then all labels are the test's.
        super().__init__(subset, probes_named(DEFAULT_PROBES, subset.targets.label_type), is_test and self.may_choose)
        self.prefixes += (VALIDATION,)
        self.trains_on_labels, self.is_classifier = trains_on_labels, is_classifier
        if subset.probe_seconds() > SECONDS_IN_SILENCE:
            say(f"Fitting the probes to the raw pixels of {subset.describe()}.")
        self.pixel_scores, _, self.pixel_hits = self.score(subset.pixels, *subset.train_and_test(subset.pixels))

    def describe(self) -> str:
        own = f"{self.metric.title}, " if self.is_classifier else ""
        return f"{own}kNN and a linear probe, on {self.data.describe()}"

    def measure(self, subject: Subject) -> Measurement:
        splits = self.data.train_and_test(subject)
        scores, _, hits = self.measure_variant(subject, splits, False)
        prefix = VALIDATION if self.queries_are_test else ""
        choosing = [scores[prefix + probe] for probe in self.probes] if self.may_choose else []
        return Measurement(
            scores
            | {f"{name}_pixels": score for name, score in self.pixel_scores.items()}
            | ({"selection_score": sum(choosing) / len(choosing)} if choosing else {}),
            partial(self._draw, *splits),
            {**hits, **{f"{name}_pixels": each for name, each in self.pixel_hits.items()}},
        )

    def _draw(self, train: LabelledFeatures, test: LabelledFeatures | None) -> list[Gallery]:
        if train.label_type != "multiclass":
            return []
        predicted = KnnProbe().cross_predict(train) if test is None else KnnProbe().predict(train, test)
        return [confusion_matrix((test or train).labels, predicted, self.data.targets.names)]

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return super().results({**scores, "pixels": self.pixel_scores}) | {"image_size": self.data.reader.image_size}

    def judge(self, judgement: Judgement) -> None:
        if self.trains_on_labels and not self.data.has_held_out:
            judgement.warnings.append(NOT_HELD_OUT)
        judgement.verdict = probe_verdict(judgement, self.metric)
        judgement.warnings += decline_warnings(judgement, self.metric)
