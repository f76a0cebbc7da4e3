"""Guarding against harm: saying whether adapting is likely to help, and exporting the parent if it scores higher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ...backbones.architectures import backbone_class
from ...backbones.vit.backbone import Vit
from ...data.resizing import Resizing
from ...evaluation.advice import describe_method
from ...evaluation.baselines import VALIDATION, BaselineScores, Variant, chosen_variant
from ...evaluation.dense.segmentation import MIOU
from ...evaluation.evaluator import Evaluator, Measurement, Results, Subject, per_query_as_text
from ...evaluation.features.eval_subset import EvalSubset
from ...evaluation.parent_trial import Spread
from ...evaluation.probes.evaluator import RunProbes
from ...evaluation.run_context import RunContext
from ...hub.usage import POOLING_WORDS, TIME_POOLING_WORDS
from ...pretrained.export import Export
from ...training.progress import Scores
from . import rules
from .objective import Adapt

MIN_IMAGES_TO_CENTER = 32  # The mean of fewer is mostly noise.
LEFT_ALONE = (
    "Not adapted: the parent already tells these images apart well ({spread}), as it does ordinary photographs, and "
    "adapting usually harms those. To adapt anyway, pass --model.trainable_layers {layers}."
)
MAY_HARM = (
    "The parent already tells these images apart well ({spread}), so adapting may have harmed it. Label a few hundred "
    "images, and compare the two with `hf-jepa eval`."
)
LIKELY_TO_HELP = "The parent sees these images as much alike ({spread}), which is where adapting usually helps."


@dataclass
class ParentGuard(Evaluator):
    """Judges the risk by the `spread` of the parent's features before the run, and chooses what the run exports."""

    run: RunContext
    objective: Adapt
    spread: Spread
    samples: EvalSubset
    probes: RunProbes | None

    @property
    def is_on(self) -> bool:
        return self.objective.settings.keep_parent_if_better

    def measure(self, subject: Subject) -> Measurement:
        return Measurement({})

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        return {"risk": {**self.spread._asdict(), "is_high": self.spread.is_risky}}

    def judge(self, results: Results) -> None:
        spread, has_labels = self.spread.describe(), not results.latest.keys().isdisjoint(("knn", MIOU))
        if self.spread.is_risky and not results.step:
            layers = rules.trained_layers(self.objective.batches.model)
            results.verdict = LEFT_ALONE.format(spread=spread, layers=layers)
        elif self.spread.is_risky and not has_labels:
            results.warnings.append(MAY_HARM.format(spread=spread))
        elif results.step and not has_labels and not results.warnings:
            results.verdict = f"{LIKELY_TO_HELP.format(spread=spread)} Only labels can show that it did."

    def better_parent(self, results: Results, baselines: Sequence[BaselineScores]) -> Variant | None:
        """The best of the parent's variants that are ahead of the model, if any is."""
        if not (self.is_on and self.probes):
            return None
        variants = [variant for each in baselines if each.is_parent for variant in each.variants]
        return best_ahead([*filter(self._can_export, variants), self._start(results, self.probes)], results.latest)

    def with_parent(self, results: Results, parent: Variant) -> Results:
        """The results of exporting the `parent`, beside which the trained model is one more baseline."""
        assert self.probes
        trained, start = results.measured["encoder"], results.measured[results.start]
        words = POOLING_WORDS[self.run.pooling], POOLING_WORDS[parent.pooling]
        protocols = {probe: text.replace(*words) for probe, text in self.probes.protocols().items()}
        if parent.time_pooling:
            words = TIME_POOLING_WORDS[self.run.time_pooling], TIME_POOLING_WORDS[parent.time_pooling]
            protocols = {probe: text.replace(*words) for probe, text in protocols.items()}
        facts = trained.facts | {"protocols": protocols, "is_the_parent": True, "image_size": parent.image_size}
        if "milliseconds" in facts:
            facts["milliseconds"] = parent.milliseconds
        # A collapse of the trained model must still be reported.
        health = {name: score for name, score in trained.scores.items() if name in results.health}
        kept = Measurement.joined([start, Measurement(health), parent.measurement()])._replace(facts=facts)
        adapted = {"adapted": trained._replace(facts={})} if results.step else {}
        return replace(results, measured=results.measured | {"encoder": kept} | adapted, warnings=[])

    def final_verdict(self, results: Results, parent: Variant | None) -> str:
        """Say what is exported, if that is not the trained model."""
        if parent is None:
            centred = (
                f" The export is the parent, with its features centred on {len(self.samples.items):,} of the images."
            )
            return results.verdict + centred if self._centers(results) else results.verdict
        assert self.probes
        kept, metric = f"the parent, with {describe_method(parent.method())}", self.probes.metric
        if not results.step:
            return f"{results.verdict} The export is {kept}."
        knn, linear = (
            f"{metric.text(results.measured['adapted'].scores[name])} against {metric.text(results.latest[name])}"
            for name in ("knn", "linear")
        )
        return f"Adapting did not beat the parent (kNN {metric.title} {knn}, linear {linear}), so the export is {kept}."

    def export(self, trained: Export, results: Results, parent: Variant | None) -> Export:
        """What the run saves in the end. Every process must call this."""
        encoder, readout, data = trained.models[""], trained.readout, trained.data
        if parent:
            encoder, data = self.objective.parent_encoder(encoder), data.model_copy(deep=True)
            if parent.center is not None:
                encoder = Vit(encoder).shifted(-torch.tensor(parent.center), parent.pooling)
            data.resize_like(Resizing(*parent.resizing))
            readout = readout._replace(image_size=parent.image_size, pooling=parent.pooling)
            if readout.clips and parent.time_pooling:
                readout = readout._replace(clips=readout.clips._replace(time_pooling=parent.time_pooling))
        elif self._centers(results):
            self.objective.eval()
            center = self.samples.features(self.run.subject(encoder)).mean(dim=0)
            encoder = Vit(encoder).shifted(-center, readout.pooling)
        return Export(trained.models | {"": encoder}, readout, data)

    def _centers(self, results: Results) -> bool:
        """Whether a run with no steps and no labels to choose by centres its parent's features.

        That usually helps a kNN search, but it would spoil the match with a text encoder.
        """
        model = self.objective.batches.model
        is_left_alone = self.is_on and not results.step and not self.samples.has_labels
        may_center = len(self.samples.items) >= MIN_IMAGES_TO_CENTER and not model.is_vision_tower
        may_center &= not self.run.reader.settings.is_video  # What stays still would then drown what moves.
        return is_left_alone and may_center and backbone_class(model).can_whiten

    def _can_export(self, variant: Variant) -> bool:
        model = self.objective.batches.model
        can_center = backbone_class(model).can_whiten and (variant.pooling != "mean" or model.exports_normed_patches)
        return variant.sees_our_pixels and (variant.center is None or can_center)

    def _start(self, results: Results, probes: RunProbes) -> Variant:
        """Step 0, which is also a variant of the parent."""
        start, reader = results.measured[results.start], self.run.reader
        scores = {name: score for name, score in start.scores.items() if name.startswith(probes.prefixes)}
        hits = per_query_as_text({name: start.per_query[name] for name in probes.shown})
        milliseconds = results.measured["encoder"].facts.get("milliseconds", 0.0)
        variant = Variant(
            reader.image_size, reader.settings.resizing, self.run.pooling, None, milliseconds, scores, hits
        )
        return variant._replace(time_pooling=self.run.time_pooling) if reader.settings.is_video else variant


def best_ahead(variants: Sequence[Variant], ours: Scores) -> Variant | None:
    """A variant is ahead by a higher kNN score, or a higher mean of both probes. A test split has no say."""
    knn, linear = (VALIDATION + probe if VALIDATION + probe in ours else probe for probe in ("knn", "linear"))
    ahead = [
        variant
        for variant in variants
        if variant.scores[knn] > ours[knn] or variant.scores[knn] + variant.scores[linear] > ours[knn] + ours[linear]
    ]
    return chosen_variant(ahead) if ahead else None
