"""A saved encoder with the options under which a command takes features from it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Place
from ..data.formats import UnreadableFiles
from ..data.settings import DataSettings
from ..data.sources.source import Source, Split
from ..data.table import SampleTable
from ..evaluation.evaluator import Subject
from ..evaluation.features.extraction import Extractor, report_unreadable
from ..evaluation.features.feature_files import Columns
from ..pretrained.encoder import Encoder
from ..pretrained.feature_spec import UNPOOLED_IN_TIME, FeatureSpec
from ..pretrained.saved_model import SavedModel
from ..pretrained.video_encoder import VideoEncoder, VideoViews
from .options import POOLINGS
from .shared import start
from .windows import in_windows


@dataclass
class FrozenModel:
    saved: SavedModel
    settings: DataSettings
    pooling: str
    image_size: int | None
    batch_size: int | None
    device: torch.device
    workers: int
    video_views: VideoViews = field(default_factory=VideoViews)

    @classmethod
    def find(
        cls,
        model: Place,
        settings: DataSettings,
        pooling: str | None,
        image_size: int | None,
        batch_size: int | None,
        num_workers: int | None,
        video_views: VideoViews | None = None,
    ) -> "FrozenModel":
        """Check the options, and tell `settings` if the data must be videos. The weights are loaded when needed."""
        if pooling not in (*POOLINGS, None):
            raise UsageError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
        device, workers = start(batch_size, num_workers)
        saved, video_views = SavedModel.find(model), video_views or VideoViews()
        saved.expect_its_data(settings)
        settings.expect_captions(False, "a command on images or videos")
        pooling = saved.pooling("aligned" if saved.kind.aligns_text and pooling in (None, "auto") else pooling)
        if video_views.time_pooling and pooling in UNPOOLED_IN_TIME:
            raise UsageError(f"time_pooling does not apply to the pooling `{pooling}`. Leave it out.")
        return cls(saved, settings, pooling, image_size, batch_size, device, workers, video_views)

    @cached_property
    def encoder(self) -> Encoder:
        return self.saved.load_encoder(self.settings, self.device, self.image_size, self.video_views)

    @cached_property
    def extractor(self) -> Extractor:
        return self.extractor_of(Subject.of(self.encoder), self.encoder)

    def extractor_of(self, subject: Subject, encoder: Encoder) -> Extractor:
        size = self.batch_size or encoder.batch_size
        return Extractor(encoder.prepare.reader, [subject], self.pooling, size, self.workers)

    def say_how_videos_are_read(self, advice: str = "For a row every so many seconds, pass --window_step.") -> None:
        if isinstance(encoder := self.encoder, VideoEncoder):
            say(f"Of each video: {encoder.describe()}. {advice}")

    def in_windows(
        self, splits: dict[str, Split], step_seconds: float, seconds: float | None = None
    ) -> dict[str, Split]:
        """Unless `seconds` is given, a window lasts as long as a video model's clip, or for an image model a step."""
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
                columns |= {"label": [item.label for item in batch.items]} if labelled else {}
                columns |= {"split": [name] * len(batch.items)} if len(splits) > 1 else {}
                nothing_yet = False
                yield columns, batch.features[0]
            unreadable.reasons |= failures.reasons
        if nothing_yet:
            raise unreadable.error(f"None of the {self.settings.noun} can be read")
        report_unreadable(unreadable)


def splits_to_embed(source: Source, settings: DataSettings) -> dict[str, Split]:
    return {settings.split: source.split(settings.split)} if settings.split else source.splits
