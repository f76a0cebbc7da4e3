"""The evaluator that fits probes to a subject's features."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from ...backbones.settings import TIME_POOLINGS
from ...common.console import say
from ...training.progress import Scores
from ..baselines import VALIDATION, Baseline, chosen_variant
from ..evaluator import NOT_HELD_OUT, SELECTION, Evaluator, Measurement, PerQuery, Results, Subject
from ..features.eval_subset import EvalSubset
from ..features.labelled_features import LabelledFeatures, Splits, each_split, stratified_mask
from ..features.probe_split import ProbeSplit
from ..galleries import doubtful_labels
from ..metrics import METRICS, Accuracy, recalls
from ..report.page import Gallery
from ..report.tables import confusion_matrix, scores_with_intervals
from . import DEFAULT_PROBES
from .knn import knn_votes
from .probe import Probe, probes_named
from .verdict import decline_warnings, probe_verdict

SECONDS_IN_SILENCE = 5


class ProbeData(Protocol):
    """Labelled samples: a run's `EvalSubset`, which is kept decoded, or the `StoredFeatures` of a command."""

    @property
    def split(self) -> ProbeSplit: ...

    def train_and_test(self, subject: Subject) -> Splits: ...

    def protocol(self, method: str, is_pooled: bool) -> str:
        """Describe a probe's `method` together with how these features were extracted."""


class Probes(Evaluator):
    """Fits and scores probes."""

    def __init__(
        self, data: ProbeData, probes: Mapping[str, Probe], queries_are_test: bool = True, chooses_in_time: bool = False
    ) -> None:
        """If it `chooses_in_time`, the features are of clips, and each subject gets the time pooling that suits it."""
        self.data, self.probes, self.chooses_in_time = data, probes, chooses_in_time
        self.time_poolings: dict[str, str] = {}  # as chosen, by the subject's name
        self.prefixes = self.shown = tuple(probes)
        self.groups, self.is_cross_validated = data.split.scored_groups, data.split.is_cross_validated
        self.warnings = data.split.warnings
        self.queries_are_test = queries_are_test
        self.metric = METRICS[next(iter(probes.values())).label_type]

    def measure(self, subject: Subject) -> Measurement:
        return self.score(subject, *self.data.train_and_test(subject), is_quiet=False)

    def at_best_in_time(self, subject: Subject) -> Splits:
        """The features in the time pooling that scores best on the training samples, which is noted."""
        splits = self.data.train_and_test(subject)
        pooled = {name: probe for name, probe in self.probes.items() if probe.is_pooled}

        def total(time_pooling: str) -> float:
            scores = self.score(subject, *splits[0].in_time(time_pooling).for_choosing(), pooled).scores
            return sum(scores[name] for name in pooled)

        best = self.time_poolings[subject.name] = max(TIME_POOLINGS, key=total)
        return each_split(splits, lambda rows: rows.in_time(best))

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
        return {name: recalls(per_query[name], self.data.split.scored_labels) for name in self.probes}

    def protocols(self) -> dict[str, str]:
        protocols = {name: self.data.protocol(probe.protocol(), probe.is_pooled) for name, probe in self.probes.items()}
        if self.is_cross_validated:
            return {name: f"{protocols[name]}; {probe.cross_validation}" for name, probe in self.probes.items()}
        return protocols

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        split = self.data.split
        return scores_with_intervals(scores, list(self.probes), len(split.scored)) | {
            "metric": self.metric.name,
            "protocols": self.protocols(),
            "is_cross_validated": self.is_cross_validated,
            "train_images": len(split.fitted),
            "test_images": len(split.scored),
            "test_groups": split.group_count,
            "repeated_test_images": split.leaks,
            **({"time_poolings": dict(self.time_poolings)} if self.time_poolings else {}),
        }

    def measure_all(
        self, subjects: Sequence[Subject], models: Sequence[Baseline], shots: Mapping[str, float]
    ) -> tuple[dict[str, Measurement], dict[str, Any], Splits]:
        """Measure `subjects` as they are, and each of `models`, whose first is the encoder, in its chosen form.

        Also returns the results for each of `shots`: numbers of training samples for each class, or shares below 1.
        Last come the features of the encoder, as they were scored.
        """
        measured: dict[str, Measurement] = {}
        features = {subject.name: (subject, self.data.train_and_test(subject)) for subject in subjects}
        for model in models:
            say(f"Fitting the probes to {model.saved.name}, at each pooling, centring and resolution")
            scores = model.score(self.data.train_and_test, self.measure_variant)
            form, own = chosen_variant(scores.variants), scores.measured()
            if model is models[0]:
                own = {"encoder": form.measurement(parameters=scores.parameters, image_size=form.image_size)}
            measured |= own
            features |= dict.fromkeys(own, model.splits_of(form, self.data.train_and_test))
        for subject in subjects:
            if self.chooses_in_time:
                features[subject.name] = subject, self.at_best_in_time(subject)
            measured[subject.name] = self.score(subject, *features[subject.name][1], is_quiet=False)

        low_shot = {}
        for shot, per_class in shots.items():
            with_few = {}
            for name, (subject, (train, test)) in features.items():
                few = train.take(stratified_mask(train.strata, per_class))
                with_few[name] = self.score(subject, few, test, is_quiet=False)._replace(facts=measured[name].facts)
            low_shot[shot] = Results([self], with_few).to_json() | {"train_images": len(few)}
        return measured, low_shot, features["encoder"][1]


class RunProbes(Probes):
    """The probes during a run, which also choose its best step and give its verdict."""

    data: EvalSubset
    pixels: Measurement

    def __init__(self, subset: EvalSubset, queries_are_test: bool, trains_on_labels: bool, is_classifier: bool) -> None:
        is_test = queries_are_test and (subset.has_held_out or subset.has_only_held_out_labels)
        self.may_choose = not (is_test and subset.has_only_held_out_labels)  # Then all labels are the test's.
        super().__init__(subset, probes_named(DEFAULT_PROBES, subset.split.label_type), is_test and self.may_choose)
        self.prefixes += (VALIDATION,)
        self.trains_on_labels, self.is_classifier = trains_on_labels, is_classifier
        if subset.probe_seconds() > SECONDS_IN_SILENCE:
            say(f"Fitting the probes to the raw pixels of {subset.describe()}.")
        is_video = subset.reader.settings.is_video
        splits = self.at_best_in_time(subset.pixels) if is_video else subset.train_and_test(subset.pixels)
        self.pixels = self.score(subset.pixels, *splits)

    def describe(self) -> str:
        own = f"{self.metric.title}, " if self.is_classifier else ""
        return f"{own}kNN and a linear probe, on {self.data.describe()}"

    def measure(self, subject: Subject) -> Measurement:
        splits = self.data.train_and_test(subject)
        measured = self.measure_variant(subject, splits, False)
        scores = measured.scores | {f"{name}_pixels": score for name, score in self.pixels.scores.items()}
        if self.may_choose:
            prefix = VALIDATION if self.queries_are_test else ""
            scores[SELECTION] = sum(scores[prefix + probe] for probe in self.probes) / len(self.probes)
        return measured._replace(scores=scores, draw=partial(self._draw, *splits))

    def _draw(self, train: LabelledFeatures, test: LabelledFeatures | None) -> list[Gallery]:
        if train.label_type != "multiclass":
            return []
        votes, scored, names = knn_votes(train, test), test or train, self.data.split.targets.names
        items = [self.data.items[row] for row in scored.chosen]
        doubtful = doubtful_labels(items, scored.labels, votes, names, self.data.reader)
        return [confusion_matrix(scored.labels, votes.argmax(1), names), *doubtful]

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return super().results(scores) | {"image_size": self.data.reader.image_size}

    def judge(self, results: Results) -> None:
        if self.trains_on_labels and not self.data.has_held_out:
            results.warnings.append(NOT_HELD_OUT)
        results.verdict = probe_verdict(results, self.metric)
        results.warnings += decline_warnings(results, self.metric)
