"""Scoring other pretrained models beside ours, each at the pooling, centring and resolution that suit it best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backbones.settings import TIME_POOLINGS
from ..common.errors import UsageError
from ..data.settings import DataSettings
from ..pretrained.encoder import Encoder
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .evaluator import MODEL, Measurement, Stopwatch, Subject, per_query_as_text, per_query_from_text
from .features.labelled_features import Splits, each_split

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
    time_pooling: str | None = None  # for videos

    def method(self) -> dict[str, Any]:
        method = {"image_size": self.image_size, "pooling": self.pooling, "is_centered": self.center is not None}
        return method | {"time_pooling": self.time_pooling} if self.time_pooling else method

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
        return scores._replace(variants=[Variant(*variant) for variant in scores.variants])

    def measured(self) -> dict[str, Measurement]:
        """Its chosen variant, as a subject of `Results`."""
        facts = {"parameters": self.parameters, "is_parent": self.is_parent, "is_local": self.is_local}
        if self.is_teacher:
            facts["is_teacher"] = True
        return {MODEL + self.name: chosen_variant(self.variants).measurement(**facts)}


@dataclass(frozen=True)
class Baseline:
    """A frozen encoder that is scored on our model's samples: at its own resolution, and at ours if lower."""

    saved: SavedModel
    is_parent: bool
    encoders: dict[Subject, Encoder] = field(default_factory=dict)
    sees_our_pixels: bool = True
    is_teacher: bool = False
    poolings: Sequence[str] = ()
    time_poolings: Sequence[str] = ()  # for videos; if there are several, the encoders give `both`

    @classmethod
    def of(
        cls, saved: SavedModel, own: Encoder, pooling: str | None, time_pooling: str | None = None, other_size: int = 0
    ) -> "Baseline":
        """Treat the model that a command is about like a baseline. A pooling that was asked for is its only one."""
        poolings, time_poolings = [pooling] if pooling else _poolings(saved, own), list[str]()
        if isinstance(own, VideoEncoder) and pooling != "aligned":
            own = replace(own, time_pooling=time_pooling or "both")
            time_poolings = [time_pooling] if time_pooling else list(TIME_POOLINGS)
        encoders = _at_both_sizes(saved, own, own.prepare.reader.settings, other_size)
        subjects = {_timed("encoder", each, each.prepare, poolings): each for each in encoders}
        return cls(saved, False, subjects, poolings=poolings, time_poolings=time_poolings)

    def loaded(
        self, data: DataSettings, image_size: int, device: torch.device, views: VideoViews, bf16: bool | None
    ) -> "Baseline":
        """Load it to take images as `data` reads them. `image_size` and the `views` of videos are our model's."""
        reading = DataSettings(media=data.media)
        own = self.saved.load_encoder(
            reading, device, video_views=replace(views, time_pooling="both") if data.is_video else None, bf16=bf16
        )
        poolings, name = _poolings(self.saved, own), self.saved.name
        subjects = {
            _timed(name, each, each.prepare.for_images_of(data, name), poolings): each
            for each in _at_both_sizes(self.saved, own, reading, image_size)
        }
        borrows = next(iter(subjects)).prepare is not own.prepare  # the statistics of `data`
        theirs = own.prepare.as_settings()
        is_alike = borrows or (theirs.image_mean, theirs.image_std) == (list(data.image_mean), list(data.image_std))
        return replace(
            self,
            encoders=subjects,
            sees_our_pixels=is_alike and not data.native_crop,
            poolings=poolings,
            time_poolings=TIME_POOLINGS if data.is_video else (),
        )

    def splits_of(self, variant: Variant, features_of: Callable[[Subject], Splits]) -> tuple[Subject, Splits]:
        """The features in the form of `variant`."""
        subject = next(each for each, encoder in self.encoders.items() if encoder.image_size == variant.image_size)
        wanted = variant.pooling, variant.time_pooling, variant.center is None
        forms = self._forms(features_of(subject))
        return subject, next(
            splits for pooling, in_time, center, splits in forms if (pooling, in_time, center is None) == wanted
        )

    def score(
        self, features_of: Callable[[Subject], Splits], measure: Callable[[Subject, Splits, bool], Measurement]
    ) -> BaselineScores:
        """Score every variant. `measure` is told whether a variant only shifts the features of the one before it."""
        variants: list[Variant] = []
        for subject, encoder in self.encoders.items():
            assert isinstance(subject.encode, Stopwatch)
            for pooling, time_pooling, center, splits in self._forms(features_of(subject)):
                found = measure(subject, splits, center is not None)
                scores, hits = dict(found.scores), per_query_as_text(found.per_query)
                if center is not None:  # A probe that standardises its features scores the same.
                    scores, hits = variants[-1].scores | scores, variants[-1].hits | hits
                size, speed = encoder.image_size, subject.encode.milliseconds
                resizing = encoder.prepare.resizing
                variants.append(
                    Variant(size, resizing, pooling, center, speed, scores, hits, self.sees_our_pixels, time_pooling)
                )
        parameters = count_parameters(encoder.backbone.model)
        is_local = self.saved.hub_id is None
        return BaselineScores(self.saved.name, is_local, self.is_parent, parameters, variants, self.is_teacher)

    def _forms(self, splits: Splits) -> Iterator[tuple[str, str | None, list[float] | None, Splits]]:
        """Yield each pooling and time pooling, first as it is and then less the mean of the training rows."""
        time_poolings: list[str | None] = [*self.time_poolings] or [None]
        width = splits[0].features.shape[1] // len(self.poolings)
        for number, pooling in enumerate(self.poolings):
            columns = each_split(splits, methodcaller("columns", slice(number * width, (number + 1) * width)))
            for time_pooling in time_poolings:
                own = each_split(columns, methodcaller("in_time", time_pooling)) if self.time_poolings[1:] else columns
                yield pooling, time_pooling, None, own
                if time_pooling in (None, "mean"):  # No export could centre what is scaled clip by clip.
                    center = own[0].mean()
                    yield pooling, time_pooling, center.tolist(), each_split(own, partial(replace, center=center))


def find_baselines(names: Sequence[str], parent: str | None, teacher: str | None, data: DataSettings) -> list[Baseline]:
    """Find the teacher, the parent and the named models, and each only once.

    Only their configs are read, so that a mistake shows before any long work.
    """
    found = [Baseline(SavedModel.find(teacher), is_parent=False, is_teacher=True)] if teacher else []
    if parent:
        found.append(Baseline(SavedModel.find(parent), is_parent=True))
    found += [Baseline(SavedModel.find(name), is_parent=False) for name in names]
    for baseline in found:
        if baseline.saved.takes_only_videos and not data.is_video:
            raise UsageError(f"{baseline.saved.name} takes videos, so it is no baseline for images.")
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
        views = own.views if isinstance(own, VideoEncoder) else None
        smaller = saved.encoder_in(own.dual or own.backbone.model, settings, image_size, views)
        return [own, replace(smaller, precision=replace(own.precision))]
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
