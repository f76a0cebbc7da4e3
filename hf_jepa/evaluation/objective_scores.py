"""The scores that an objective or its encoder computes for itself, such as a classifier's accuracy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..pretrained.kinds import trained_backbone
from ..training.progress import Scores
from .evaluator import Evaluator, Measurement, PerQuery, Results, Subject
from .features.eval_subset import EvalSubset
from .metrics import METRICS, Metric, accuracy_scores, interval_of, recalls
from .probes.verdict import classifier_verdict
from .run_context import RunContext

PER_QUERY = "_per_query"  # after the name of a score that is not the mean of its results for each query


@dataclass
class ObjectiveScores(Evaluator):
    """Collects the objective's own scores. It also serves as the `HeldOut` that is passed to `Objective.scores`."""

    run: RunContext
    subset: EvalSubset

    prefixes = shown = ("accuracy", "top5_accuracy", "mean_average_precision", "r2", "r2_mae", "validation_loss")
    headlines = ("accuracy", "mean_average_precision", "r2", "map", "ndcg", "zero_shot")

    def __post_init__(self) -> None:
        self.groups, self.is_cross_validated = self.subset.split.scored_groups, self.subset.split.is_cross_validated

    @property
    def metric(self) -> Metric:
        return METRICS[self.subset.split.label_type]

    @property
    def labels(self) -> list[str | None]:
        return self.subset.split.scored_labels

    def outputs(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.subset.map_queries(self.run.on_views(function))

    def measure(self, subject: Subject) -> Measurement:
        own = self.run.objective.scores(subject.model, self)
        hits = {name: each.cpu().numpy() for name, each in own.items() if isinstance(each, Tensor) and each.ndim}
        scores = {name: float(hits[name].mean() if name in hits else each) for name, each in own.items()}
        scores = {name: score for name, score in scores.items() if not name.endswith(PER_QUERY)}
        hits = {name.removesuffix(PER_QUERY): each for name, each in hits.items()}
        if self.recalls(hits):
            scores |= accuracy_scores("accuracy", hits["accuracy"], self.groups)
        return Measurement(scores | trained_backbone(subject.model).validation_metrics(self.outputs), per_query=hits)

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        if (headline := self.metric.name) not in (latest := scores["encoder"]):
            return {}
        intervals = {headline: interval_of(latest, headline, len(self.labels))}
        return {name: latest[name] for name in self.shown if name in latest} | {"intervals": intervals}

    def recalls(self, per_query: PerQuery) -> dict[str, dict[str, float]]:
        if not self.subset.has_labels or len(per_query.get("accuracy", ())) != len(self.labels):
            return {}
        return {"accuracy": recalls(per_query["accuracy"], self.labels)}

    def judge(self, results: Results) -> None:
        if "unknown_class_share" not in (latest := results.latest):  # Only a classifier has it.
            return
        chance = self.metric.chance(self.run.data.targets.encode(self.labels))
        results.verdict = classifier_verdict(results, self.metric, latest.get("largest_class_share", chance))
        if share := latest["unknown_class_share"]:
            fate = "are of classes that training lacks, and count as misses"
            fate = fate if "accuracy" in latest else "have tags that training lacks, which are not scored"
            results.warnings.append(f"{share:.1%} of the held-out samples {fate}.")
