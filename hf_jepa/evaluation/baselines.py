"""Scoring other pretrained models beside ours, each at its best pooling, centring and resolution."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backbones.encoder import Encoder
from ..backbones.saved_model import SavedModel
from ..common.errors import UsageError
from ..data.settings import DataSettings
from .comparison import compare
from .evaluator import Measurement, Stopwatch, Subject, per_query_as_text, per_query_from_text
from .features.labelled_features import LabelledFeatures
from .metrics import interval_of, reported

Splits = tuple[LabelledFeatures, LabelledFeatures | None]


class Variant(NamedTuple):
    """One way of taking features from a baseline, with its results. It is plain JSON, because checkpoints keep it."""

    image_size: int
    resizing: Sequence[Any]  # the fields of a `Resizing`
    pooling: str
    center: list[float] | None  # what is subtracted from the features
    milliseconds: float
    scores: dict[str, float]
    hits: dict[str, str]  # from `per_query_as_text`
    sees_our_pixels: bool = True  # whether our model's preprocessing would give it the same, but for the resizing

    def method(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "pooling": self.pooling, "is_centered": self.center is not None}


def best_variant(variants: Sequence[Variant], score: str) -> Variant:
    """The variant with the highest `score`. Among equals it has the best other scores, and then comes first."""
    scored = (variant for variant in variants if score in variant.scores)
    return max(scored, key=lambda variant: (variant.scores[score], sum(variant.scores.values())))


class BaselineScores(NamedTuple):
    name: str
    is_local: bool  # Its name is then a path, which must not be published.
    is_parent: bool
    parameters: int
    variants: list[Variant]
    is_teacher: bool = False

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> "BaselineScores":
        scores = cls(*stored)
        return scores._replace(variants=[Variant._make(variant) for variant in scores.variants])

    def results(self, probes: Sequence[str], ours: Measurement, is_cross_validated: bool) -> dict[str, Any]:
        """This baseline's part of the results. Each probe takes its best variant, which can only favour it."""
        best = {probe: best_variant(self.variants, probe) for probe in probes}
        scores = {name: score for probe in probes for name, score in reported(best[probe].scores, [probe]).items()}
        facts = {"parameters": self.parameters, "milliseconds": best[probes[0]].milliseconds}
        facts |= {"is_parent": self.is_parent, "is_local": self.is_local} | (
            {"is_teacher": True} if self.is_teacher else {}
        )
        parts: dict[str, Any] = {"intervals": {}, "comparisons": {}}
        for probe in probes:
            hits = per_query_from_text(best[probe].hits)[probe]
            parts["intervals"][probe] = interval_of(best[probe].scores, probe, len(hits))
            test = compare(ours.scores[probe], scores[probe], ours.per_query[probe], hits, is_cross_validated)
            parts["comparisons"][probe] = test.to_json()
        entry = scores | facts | {"methods": {probe: best[probe].method() for probe in probes}}
        return {
            "baselines": {"models": {self.name: entry}},
            "intervals": {"baselines": {"models": {self.name: parts["intervals"]}}},
            "comparisons": {"models": {self.name: parts["comparisons"]}},
        }


@dataclass(frozen=True)
class Baseline:
    """A frozen image encoder that is scored on our model's samples: at its own resolution, and at ours if lower."""

    saved: SavedModel
    is_parent: bool
    encoders: dict[Subject, Encoder] = field(default_factory=dict)
    sees_our_pixels: bool = True
    is_teacher: bool = False

    @classmethod
    def find(cls, name: str, is_parent: bool = False) -> "Baseline":
        """Read only the model's config, so that a mistake shows before any long work."""
        saved = SavedModel.find(name)
        if saved.kind.media(saved.config) != "image":
            raise UsageError(f"Baselines are image models, and {name} takes videos.")
        return cls(saved, is_parent)

    def loaded(self, data: DataSettings, image_size: int, device: torch.device) -> "Baseline":
        """Load it to take images as `data` reads them. `image_size` is that of our model."""
        own = self.saved.load_encoder(DataSettings(), device)
        encoders = [own]
        if image_size < own.image_size and own.backbone.takes_size(image_size):
            encoders.append(self.saved.encoder_in(own.dual or own.backbone.model, DataSettings(), image_size))
        subjects = {self._timed(each, each.prepare.for_images_of(data, self.saved.name)): each for each in encoders}
        borrows = next(iter(subjects)).prepare is not own.prepare  # the statistics of `data`
        theirs = own.prepare.as_settings()
        is_alike = borrows or (theirs.image_mean, theirs.image_std) == (list(data.image_mean), list(data.image_std))
        return replace(self, encoders=subjects, sees_our_pixels=is_alike and not data.native_crop)

    def _timed(self, encoder: Encoder, prepare: Callable[[Tensor], Tensor]) -> Subject:
        def encode(pixel_values: Tensor, pooling: str) -> Tensor:
            if pooling == "tokens":
                return encoder(pixel_values, pooling)
            return encoder(pixel_values, "+".join(_poolings(encoder))).flatten(1)

        return Subject(self.saved.name, Stopwatch(encode), prepare=prepare)

    def score(
        self, features_of: Callable[[Subject], Splits], measure: Callable[[Subject, Splits, bool], Measurement]
    ) -> BaselineScores:
        """Score every variant. `measure` is told whether a variant only shifts the features of the one before it."""
        variants: list[Variant] = []
        for subject, encoder in self.encoders.items():
            assert isinstance(subject.encode, Stopwatch)
            for pooling, center, splits in _variants(features_of(subject), _poolings(encoder)):
                found = measure(subject, splits, center is not None)
                scores, hits = dict(found.scores), per_query_as_text(found.per_query)
                if center is not None:  # A probe that standardises its features scores the same.
                    scores, hits = variants[-1].scores | scores, variants[-1].hits | hits
                size, speed = encoder.image_size, subject.encode.milliseconds
                resizing = encoder.prepare.resizing
                variants.append(Variant(size, resizing, pooling, center, speed, scores, hits, self.sees_our_pixels))
        parameters = count_parameters(encoder.backbone.model)
        is_local = self.saved.hub_id is None
        return BaselineScores(self.saved.name, is_local, self.is_parent, parameters, variants, self.is_teacher)


def find_baselines(names: Sequence[str], parent: str | None, teacher: str | None = None) -> list[Baseline]:
    """Find the teacher, the parent and the named models, and each only once."""
    found = [replace(Baseline.find(teacher), is_teacher=True)] if teacher else []
    found += [*([Baseline.find(parent, is_parent=True)] if parent else []), *map(Baseline.find, names)]
    unique: dict[Any, Baseline] = {}
    for baseline in found:
        unique.setdefault(baseline.saved.identity, baseline)
    return list(unique.values())


def cost_of(subject: Subject, encoder: Any) -> dict[str, float]:
    """The size and speed of our model, whose `subject` has been timed by a `Stopwatch`."""
    assert isinstance(subject.encode, Stopwatch)
    return {"parameters": count_parameters(encoder), "milliseconds": subject.encode.milliseconds}


def count_parameters(model: Any) -> int:
    """Count an encoder's weights as they are saved, with a position table whether it learns or not."""
    return sum(tensor.numel() for tensor in model.base_model.state_dict().values())


def _poolings(encoder: Encoder) -> list[str]:
    return list(dict.fromkeys([encoder.backbone.own_pooling, "mean"]))


def _variants(splits: Splits, poolings: Sequence[str]) -> Iterator[tuple[str, list[float] | None, Splits]]:
    """Yield each pooling's columns, first as they are and then less the mean of the training rows."""
    train, test = splits
    width = train.features.shape[1] // len(poolings)
    for number, pooling in enumerate(poolings):
        columns = slice(number * width, (number + 1) * width)
        center = train.columns(columns).mean()
        for each in (None, center):
            changed = train.columns(columns, each), test.columns(columns, each) if test else None
            yield pooling, None if each is None else each.tolist(), changed
