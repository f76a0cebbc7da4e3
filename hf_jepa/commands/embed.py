"""`hf-jepa embed`: one row of features for each image, video, window of a video or sentence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import PartialState

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..common.precision import Precision
from ..data.sources.lists import read_sentences
from ..data.table import SampleTable
from ..evaluation.features.feature_files import SUFFIXES, Columns, files_beside, write_features
from ..pretrained.feature_spec import FeatureSpec, sum_of_weights
from ..pretrained.saved_model import SavedModel
from ..pretrained.text_tower import TEXTS_AT_ONCE, embed_texts, load_tokenizer, tokenized
from ..pretrained.video_encoder import VideoViews
from .frozen_model import FeatureOptions, FrozenModel, splits_to_embed
from .options import EMBED_FLAGS
from .shared import data_settings, open_source, start
from .windows import check_window_step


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
    clips: int | None = None,
    crops: int = 1,
    num_frames: int | None = None,
    time_pooling: str | None = None,
    window_step: float | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> Embeddings | None:
    """Compute a model's features for images or videos. Write them to `out`, or return them if `out` is None.

    `data` is anything that `data.train` or `train(dataset=...)` takes. `data_options` are `data.*` keys.
    A video's row is the mean over the clips that cover it, or over `clips` x `crops` views. With `window_step` it has
    a row every so many seconds. `time_pooling` is "both" for appearance and motion, "motion" or "mean".
    By default `pooling` is the one that the model's export records, or else the mean patch token. For a dual encoder
    it is the unit vector that is aligned with text.

    Half precision is used where it is faster and keeps the features. With `bf16=False` they are exactly fp32's.
    """
    outputs = Outputs()
    path = None if out is None else add_features_file(outputs, out)
    if path and path.suffix == ".csv" and pooling == "dense":
        raise UsageError("A CSV file holds one vector for each sample. Write dense features to .npy or .parquet.")
    views = VideoViews(clips, crops, num_frames, time_pooling)
    options = FeatureOptions(pooling, image_size, batch_size, num_workers, bf16, views)
    frozen = FrozenModel.for_data(model, [], outputs, data_options, EMBED_FLAGS, options)
    settings = frozen.settings
    splits = splits_to_embed(open_source(data, settings, outputs), settings)
    check_window_step(window_step, settings, clips)
    heads = [split if isinstance(split, SampleTable) else split.head(16) for split in splits.values()]
    labelled = any(head.labels for head in heads)
    if window_step:
        splits = frozen.in_windows(splits, window_step)
    else:
        frozen.say_how_videos_are_read()
    batches = frozen.batches(splits, labelled, bool(window_step))
    if path is None:
        return _collect(list(batches))
    write_features_file(outputs, path, batches, frozen.spec())
    for _ in batches:  # The other processes encode their share for the one that writes.
        pass
    return None


def add_features_file(outputs: Outputs, out: Place) -> Path:
    path = outputs.add_file(out, "--out", SUFFIXES)
    for beside in files_beside(path):
        outputs.add_file(beside, "--out")
    return path


def write_features_file(
    outputs: Outputs, path: Path, batches: Iterable[tuple[Columns, np.ndarray]], spec: FeatureSpec
) -> None:
    if PartialState().is_main_process:
        with outputs.writing_into(path.parent, last=path.name) as staging:
            write_features(batches, staging / path.name, spec)
        beside = list(map(str, files_beside(path)))
        say(f"Wrote {path}, with {' and '.join(beside)}" if beside else f"Wrote {path}")


def _collect(batches: list[tuple[Columns, np.ndarray]]) -> Embeddings:
    joined = {name: [value for columns, _ in batches for value in columns[name]] for name in batches[0][0]}
    spans = np.array([joined["start"], joined["end"]]).T if "start" in joined else None
    return Embeddings(joined["id"], joined.get("label"), np.concatenate([features for _, features in batches]), spans)


def embed_text(
    model: Place, texts: str | Sequence[str], out: Place | None = None, *, bf16: bool | None = None
) -> Embeddings | None:
    """Embed `texts` with a dual encoder. Write the vectors to `out`, or return them if `out` is None.

    The ids are the texts. The vectors have unit length, so the dot product with a vector that `embed` gives for the
    same model is their cosine similarity.
    """
    outputs = Outputs()
    return _embed(model, texts, outputs, None if out is None else add_features_file(outputs, out), bf16)


def embed_text_file(model: Place, file: Path, out: Place, caption_column: str | None, bf16: bool | None) -> None:
    """Embed each line of a `.txt` file, or each caption in a table."""
    outputs = Outputs()
    path = add_features_file(outputs, out)
    outputs.check_inputs([file])
    settings = data_settings({"caption_column": caption_column}, EMBED_FLAGS)
    settings.expect_captions(True, "")
    texts = [sentence.captions[0] for sentence in read_sentences(file.expanduser(), settings, say)]
    _embed(model, texts, outputs, path, bf16)


def _embed(
    model: Place, texts: str | Sequence[str], outputs: Outputs, path: Path | None, bf16: bool | None
) -> Embeddings | None:
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise UsageError("Give one or more texts, none of them empty.")
    texts = [text.encode(errors="replace").decode() for text in texts]
    saved = SavedModel.find(model)
    saved.check_aligns_text("Embedding text needs")
    dual, tokenizer = saved.load(start(None, None)[0]), load_tokenizer(saved.name)

    parts = [texts[first : first + TEXTS_AT_ONCE] for first in range(0, len(texts), TEXTS_AT_ONCE)]
    if truncated := sum(int(tokenized(tokenizer, part)["truncated"].sum()) for part in parts):
        say(f"Warning: {truncated:,} texts are cut off at the model's {tokenizer.model_max_length} tokens.")
    precision, encode = Precision.of(dual, bf16), partial(embed_texts, dual, tokenizer)
    batches = (({"id": part}, precision.run(encode, part).numpy()) for part in parts)
    if path is None:
        return _collect(list(batches))
    write_features_file(outputs, path, batches, FeatureSpec(sum_of_weights(dual), "aligned"))
    return None
