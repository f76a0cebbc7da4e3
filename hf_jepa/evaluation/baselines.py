"""Scoring other pretrained models beside ours, each at the pooling, centring and resolution that suit it best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common.errors import UsageError
from ..data.settings import DataSettings
from ..pretrained.encoder import Encoder
from ..pretrained.saved_model import SavedModel
from .evaluator import MODEL, Measurement, Stopwatch, Subject, per_query_as_text, per_query_from_text
from .features.labelled_features import Splits

VALIDATION = "selection_"  # before a probe's name: its score on training samples, where the queries are a test split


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

    def measurement(self, **facts: Any) -> Measurement:
        facts |= {"milliseconds": self.milliseconds, "methods": dict.fromkeys(self.hits, self.method())}
        return Measurement(self.scores, per_query=per_query_from_text(self.hits), facts=facts)


def chosen_variant(variants: Sequence[Variant]) -> Variant:
    """The first variant with the highest mean score. The labels of a test split have no say."""
    names = [VALIDATION + name for name in variants[0].hits if VALIDATION + name in variants[0].scores]
    return max(variants, key=lambda variant: sum(variant.scores[name] for name in names or variant.hits))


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

    def measured(self) -> dict[str, Measurement]:
        """Its chosen variant, as a subject of `Results`."""
        facts = {"parameters": self.parameters, "is_parent": self.is_parent, "is_local": self.is_local}
        if self.is_teacher:
            facts["is_teacher"] = True
        return {MODEL + self.name: chosen_variant(self.variants).measurement(**facts)}


@dataclass(frozen=True)
class Baseline:
    """A frozen image encoder that is scored on our model's samples: at its own resolution, and at ours if lower."""

    saved: SavedModel
    is_parent: bool
    encoders: dict[Subject, Encoder] = field(default_factory=dict)
    sees_our_pixels: bool = True
    is_teacher: bool = False
    poolings: Sequence[str] = ()

    @classmethod
    def of(cls, saved: SavedModel, own: Encoder, pooling: str | None, other_size: int = 0) -> "Baseline":
        """Treat the model that a command is about like a baseline. A `pooling` that was asked for is its only one."""
        poolings = [pooling] if pooling else _poolings(saved, own)
        encoders = _at_both_sizes(saved, own, own.prepare.reader.settings, other_size)
        subjects = {_timed("encoder", each, each.prepare, poolings): each for each in encoders}
        return cls(saved, False, subjects, poolings=poolings)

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
        poolings, name = _poolings(self.saved, own), self.saved.name
        subjects = {
            _timed(name, each, each.prepare.for_images_of(data, name), poolings): each
            for each in _at_both_sizes(self.saved, own, DataSettings(), image_size)
        }
        borrows = next(iter(subjects)).prepare is not own.prepare  # the statistics of `data`
        theirs = own.prepare.as_settings()
        is_alike = borrows or (theirs.image_mean, theirs.image_std) == (list(data.image_mean), list(data.image_std))
        return replace(self, encoders=subjects, sees_our_pixels=is_alike and not data.native_crop, poolings=poolings)

    def splits_of(self, variant: Variant, features_of: Callable[[Subject], Splits]) -> tuple[Subject, Splits]:
        """The features in the form of `variant`."""
        subject = next(each for each, encoder in self.encoders.items() if encoder.image_size == variant.image_size)
        forms = _variants(features_of(subject), self.poolings)
        wanted = variant.pooling, variant.center is None
        return subject, next(splits for pooling, center, splits in forms if (pooling, center is None) == wanted)

    def score(
        self, features_of: Callable[[Subject], Splits], measure: Callable[[Subject, Splits, bool], Measurement]
    ) -> BaselineScores:
        """Score every variant. `measure` is told whether a variant only shifts the features of the one before it."""
        variants: list[Variant] = []
        for subject, encoder in self.encoders.items():
            assert isinstance(subject.encode, Stopwatch)
            for pooling, center, splits in _variants(features_of(subject), self.poolings):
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


def _poolings(saved: SavedModel, encoder: Encoder) -> list[str]:
    return list(dict.fromkeys([encoder.backbone.own_pooling, saved.pooling(None), "mean"]))


def _at_both_sizes(saved: SavedModel, own: Encoder, settings: DataSettings, image_size: int) -> list[Encoder]:
    if 0 < image_size < own.image_size and own.backbone.takes_size(image_size):
        return [own, saved.encoder_in(own.dual or own.backbone.model, settings, image_size)]
    return [own]


def _timed(name: str, encoder: Encoder, prepare: Callable[[Tensor], Tensor], poolings: Sequence[str]) -> Subject:
    """A subject that gives the features of all `poolings` side by side."""

    def encode(pixel_values: Tensor, pooling: str) -> Tensor:
        return (
            encoder(pixel_values, pooling)
            if pooling == "tokens"
            else encoder(pixel_values, "+".join(poolings)).flatten(1)
        )

    return Subject(name, Stopwatch(encode), prepare=prepare)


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
