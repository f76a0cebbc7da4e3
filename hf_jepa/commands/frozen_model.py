"""A saved encoder with the options under which a command takes features from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..data.formats import UnreadableFiles
from ..data.settings import DataSettings
from ..data.sources.source import Source, Split
from ..data.table import SampleTable
from ..evaluation.evaluator import Subject
from ..evaluation.features.extraction import Extractor, report_unreadable
from ..evaluation.features.feature_files import Columns, files_beside
from ..evaluation.features.gallery import FeatureFile
from ..evaluation.features.stored_samples import are_stored
from ..pretrained.encoder import Encoder
from ..pretrained.feature_spec import UNPOOLED_IN_TIME, FeatureSpec
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .options import POOLINGS
from .shared import data_settings, start
from .windows import in_windows


class FeatureOptions(NamedTuple):
    """A command's options on taking features, as they were given."""

    pooling: str | None
    image_size: int | None
    batch_size: int | None
    num_workers: int | None
    bf16: bool | None
    views: VideoViews


@dataclass
class FrozenModel:
    saved: SavedModel
    settings: DataSettings
    pooling: str
    image_size: int | None
    batch_size: int | None
    device: torch.device
    workers: int
    bf16: bool | None
    video_views: VideoViews
    feature_files: Sequence[FeatureFile]  # among the command's data

    @classmethod
    def for_data(
        cls,
        model: Place,
        places: Sequence[Any],
        outputs: Outputs,
        data_options: dict[str, Any],
        flags: tuple[str, ...],
        options: FeatureOptions,
        has_text: bool = False,
    ) -> "FrozenModel":
        """Check the options, and note in the settings if the data must be videos. The weights are loaded when needed.

        If one of `places` is a file of features, other samples are read as its own were.
        """
        pooling, image_size, batch_size, num_workers, bf16, video_views = options
        places = [*places, data_options.get("root")]
        files = [each if isinstance(each, FeatureFile) else FeatureFile.written_by_embed(each) for each in places]
        found = list(filter(None, files))
        outputs.check_inputs(path for file in found for path in (file.path, *files_beside(file.path)))
        pooling = None if pooling == "auto" else pooling
        if found and (spec := found[0].spec):
            if image_size and spec.image_size is None and spec.pooling != "aligned":
                raise UsageError(f"{found[0].path} was made at the model's own image_size. Leave --image_size out.")
            pooling, image_size = pooling or spec.pooling, image_size or spec.image_size
            data_options, video_views = read_like(spec, SavedModel.find(model), data_options, video_views)
        settings = data_settings(data_options, flags)
        if pooling not in (*POOLINGS, None):
            raise UsageError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
        device, workers = start(batch_size, num_workers)
        saved = SavedModel.find(model)
        saved.expect_its_data(settings)
        settings.expect_captions(has_text, "a command on images or videos")
        pooling = saved.pooling("aligned" if saved.kind.aligns_text and pooling is None else pooling)
        if video_views.time_pooling and pooling in UNPOOLED_IN_TIME:
            raise UsageError(f"time_pooling does not apply to the pooling `{pooling}`. Leave it out.")
        return cls(saved, settings, pooling, image_size, batch_size, device, workers, bf16, video_views, found)

    @cached_property
    def encoder(self) -> Encoder:
        return self.saved.load_encoder(self.settings, self.device, self.image_size, self.video_views, self.bf16)

    @cached_property
    def extractor(self) -> Extractor:
        return self.extractor_of(Subject.of(self.encoder), self.encoder)

    def extractor_of(self, subject: Subject, encoder: Encoder) -> Extractor:
        size = self.batch_size or encoder.batch_size
        return Extractor(encoder.prepare.reader, [subject], self.pooling, size, self.workers)

    def say_how_videos_are_read(self, advice: str = "For a row every so many seconds, pass --window_step.") -> None:
        if isinstance(encoder := self.encoder, VideoEncoder) and not self.feature_files:
            say(f"Of each video: {encoder.describe()}. {advice}")

    def in_windows(
        self, splits: dict[str, Split], step_seconds: float, seconds: float | None = None
    ) -> dict[str, Split]:
        """Unless `seconds` is given, a window lasts as long as a video model's clip, or for an image model a step."""
        if any(map(are_stored, splits.values())):
            raise UsageError("Features cannot be cut into windows. Give --window_step to `embed`, or give the videos.")
        encoder = self.encoder
        assert isinstance(encoder, VideoEncoder)
        seconds = seconds or (None if encoder.backbone.is_video else step_seconds)
        return in_windows(splits, encoder.prepare.reader, step_seconds, seconds)

    def pool_by(self, pooling: str, time_pooling: str | None) -> None:
        """Take features in another form from now on."""
        self.pooling = pooling
        if time_pooling and isinstance(self.encoder, VideoEncoder):
            self.encoder = replace(self.encoder, time_pooling=time_pooling)
        self.extractor = self.extractor_of(Subject.of(self.encoder), self.encoder)

    def read_like_clips_of(self, seconds: float) -> None:
        """From now on, read a far longer video as several clips of this length."""
        encoder = self.encoder
        assert isinstance(encoder, VideoEncoder)
        reader = replace(encoder.prepare.reader, fitted_seconds=seconds)
        self.encoder = replace(encoder, prepare=replace(encoder.prepare, reader=reader))
        self.extractor = replace(self.extractor, reader=reader)

    def spec(self) -> FeatureSpec:
        return FeatureSpec.of(self.encoder, self.pooling)

    def check_feature_files(self) -> None:
        """Refuse features that this model, with these options, would not give. Call it once the data is open."""
        for file in self.feature_files:
            if file.spec is None:
                say(f"Warning: {file.path} does not say how it was made. Give the model and flags that made it.")
            elif not file.spec.has_model_of(now := self.spec()):
                raise UsageError(f"{file.path} was not made by {self.saved.name}. Give the model that `embed` had.")
            elif flags := file.spec.differing_flags(now):
                raise UsageError(f"{file.path} was made with another {flags[0]}. Leave --{flags[0]} out.")
            elif file.spec.reading is None and file.spec.pooling != "aligned":
                say(f"Warning: {file.path} does not say how its pixels were read. Give the `data.*` flags of `embed`.")

    def batches(
        self, splits: dict[str, Split], labelled: bool = False, are_windows: bool = False
    ) -> Iterator[tuple[Columns, np.ndarray]]:
        """Yield the features of all `splits`, with their ids, any spans and splits, and their labels if `labelled`."""
        heads = (split if isinstance(split, SampleTable) else split.head(16) for split in splits.values())
        has_spans = are_windows or (self.settings.reads_spans and any(head.has("span") for head in heads))
        unreadable, nothing_yet = UnreadableFiles(self.settings.max_unreadable), True
        for name, split in splits.items():
            failures = UnreadableFiles(unreadable.max_share)
            for batch in self.extractor(split, failures, name if len(splits) > 1 else "Embedding"):
                columns: Columns = {"id": [item.id for item in batch.items]}
                if has_spans:
                    spans = [item.span or (0.0, math.inf) for item in batch.items]
                    columns |= {"start": [start for start, _ in spans], "end": [end for _, end in spans]}
                if labelled:
                    columns["label"] = [item.label for item in batch.items]
                if len(splits) > 1:
                    columns["split"] = [name] * len(batch.items)
                nothing_yet = False
                yield columns, batch.features[0]
            unreadable.reasons |= failures.reasons
        if nothing_yet:
            raise unreadable.error(f"None of the {self.settings.noun} can be read")
        report_unreadable(unreadable)


def read_like(
    spec: FeatureSpec, saved: SavedModel, data_options: dict[str, Any], views: VideoViews
) -> tuple[dict[str, Any], VideoViews]:
    """Add what `spec` says of reading samples to the options that were given."""
    data_options = {**(spec.reading or {}), **data_options}
    if spec.views or saved.takes_only_videos:
        given: dict[str, Any] = {key: getattr(views, key) for key in views.given()}
        return {"media": "video", **data_options}, replace(spec.video_views, **given)
    return {"media": "image", **data_options} if spec.image_size else data_options, views


def splits_to_embed(source: Source, settings: DataSettings) -> dict[str, Split]:
    return {settings.split: source.split(settings.split)} if settings.split else source.splits
