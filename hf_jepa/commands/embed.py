"""`hf-jepa embed`: one row of features for each image, video or window of a video."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from accelerate import PartialState

from ..backbones.saved_model import Place, SavedModel
from ..backbones.video_encoder import VideoEncoder, VideoViews
from ..common.console import say
from ..common.errors import UsageError
from ..data.formats import UnreadableImage
from ..data.image_set import ImageSet, Item
from ..data.opening import find_split
from ..data.reading import as_unreadable
from ..data.sources.source import Split
from ..data.streams import Fetched, Stream
from ..data.unreadable import UnreadableFiles
from ..data.video.reading import ClipReader
from ..evaluation.evaluator import Subject
from ..evaluation.features.extraction import Extractor, report_unreadable
from ..evaluation.features.feature_files import SUFFIXES, Columns, index_path, write_features
from .options import EMBED_FLAGS, POOLINGS
from .output import writing_to
from .shared import data_settings, open_source, start, writable


@dataclass(frozen=True)
class Embeddings:
    """The result of `embed` or `embed_text`: a row of features for each sample, with its id and label."""

    ids: list[str | int]
    labels: list[str | None] | None
    features: np.ndarray  # (rows, width), or dense: (rows, time steps of a video, patch rows, patch columns, width)
    spans: np.ndarray | None = None  # (rows, 2): the seconds at which each window starts and ends


def embed(
    model: Place,
    data: Any,
    out: Place | None = None,
    *,
    pooling: str | None = None,
    image_size: int | None = None,
    clips: int = 1,
    crops: int = 1,
    num_frames: int | None = None,
    window_step: float | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    **data_options: Any,
) -> Embeddings | None:
    """Compute a model's features for images or videos. Write them to `out`, or return them if `out` is None.

    `data` is anything that `data.train` or `train(dataset=...)` takes. `data_options` are `data.*` keys.
    A video's row is the mean over `clips` x `crops` views; with `window_step` it has a row every so many seconds.
    By default `pooling` is the one that the model's export records, or else the mean patch token. For a dual encoder
    it is the unit vector that is aligned with text.
    """
    if pooling not in (*POOLINGS, None):
        raise UsageError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
    path = None if out is None else writable(out, SUFFIXES)
    settings = data_settings(data_options, EMBED_FLAGS)
    device, workers = start(batch_size, num_workers)
    video_views = VideoViews(clips, crops, num_frames)
    saved = SavedModel.find(model)
    saved.expect_its_data(settings, video_views)
    pooled_by = saved.pooling("aligned" if saved.kind.aligns_text and pooling in (None, "auto") else pooling)
    settings.expect_captions(False, "`embed` of DATA")
    if window_step is not None and not (settings.is_video and clips == 1 and 0 < window_step < math.inf):
        raise UsageError("window_step needs a video model, a time above 0, and no clips.")
    source = open_source(data, settings)
    splits = {settings.split: find_split(source, settings.split)} if settings.split else source.splits
    encoder = saved.load_encoder(settings, device, image_size, video_views)
    heads = [split if isinstance(split, ImageSet) else split.head(16) for split in splits.values()]
    labelled = any(head.labels for head in heads)
    has_spans = bool(window_step) or (
        settings.spans and any(head.span(row) for head in heads for row in range(len(head)))
    )
    if isinstance(encoder, VideoEncoder) and window_step:
        reader = encoder.prepare.reader
        splits = {name: Stream([partial(_windows, split, reader, window_step)]) for name, split in splits.items()}
    elif isinstance(encoder, VideoEncoder):
        say(f"Of each video: {encoder.describe()}." + " For more of it, pass --clips or --window_step." * (clips == 1))
    extract = Extractor(
        encoder.prepare.reader, [Subject.of(encoder)], pooled_by, batch_size or encoder.batch_size, workers
    )

    unreadable = UnreadableFiles(settings.max_unreadable)
    batches = _batches(splits, labelled, has_spans, extract, unreadable)
    embeddings = None
    if path is None:
        embeddings = _collect(list(batches))
    elif PartialState().is_main_process:
        with writing_to(path):
            write_features(batches, path)
        say(f"Wrote {path}" + ("" if path.suffix == ".parquet" else f" and {index_path(path)}"))
    else:
        for _ in batches:
            pass
    report_unreadable(unreadable)
    return embeddings


def _windows(split: Split, reader: ClipReader, step_seconds: float) -> Iterator[Item]:
    for item in split.items():
        try:
            with as_unreadable():
                item = item._replace(fetch=Fetched(item.fetch()))  # once, in case it is a download
            yield from reader.windows(item, step_seconds)
        except UnreadableImage as error:
            yield item._replace(fetch=Fetched(error))


def _batches(
    splits: dict[str, Split], labelled: bool, has_spans: bool, extract: Extractor, unreadable: UnreadableFiles
) -> Iterator[tuple[Columns, np.ndarray]]:
    nothing_yet = True
    for name, split in splits.items():
        failures = UnreadableFiles(unreadable.max_share)
        for batch in extract(split, failures, name if len(splits) > 1 else "Embedding"):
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
        raise unreadable.error(f"None of the {extract.reader.settings.noun} can be read")


def _collect(batches: list[tuple[Columns, np.ndarray]]) -> Embeddings:
    joined = {name: [value for columns, _ in batches for value in columns[name]] for name in batches[0][0]}
    spans = np.array([joined["start"], joined["end"]]).T if "start" in joined else None
    return Embeddings(joined["id"], joined.get("label"), np.concatenate([features for _, features in batches]), spans)
