"""`hf-jepa embed`: one row of features for each image."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate import PartialState

from ..data.image_set import ImageSet
from ..data.opening import find_split
from ..data.sources.source import Split
from ..data.unreadable import UnreadableFiles
from ..errors import UsageError
from ..evaluation.encoders import Encoder
from ..evaluation.extraction import Extractor
from ..evaluation.feature_files import SUFFIXES, Columns, index_path, write_features
from ..training.reporting import say
from .choices import POOLINGS
from .shared import Place, data_settings, name_unreadable, open_source, start, writable


@dataclass(frozen=True)
class Embeddings:
    ids: list[str | int]
    labels: list[str | None] | None
    features: np.ndarray  # (images, width), or (images, rows, columns, width)


def embed(
    model: Place,
    data: Any,
    out: Place | None = None,
    *,
    pooling: str = "mean",
    image_size: int | None = None,
    batch_size: int = 64,
    num_workers: int | None = None,
    **data_options: Any,
) -> Embeddings | None:
    """Write the features of `data` to `out`, or with no `out` return them.

    `data` is anything that `data.train` or `train(dataset=...)` takes. `data_options` are `data.*` keys.
    """
    if pooling not in POOLINGS:
        raise UsageError(f"pooling must be one of {', '.join(POOLINGS)}, not {pooling!r}.")
    path = None if out is None else writable(out, SUFFIXES)
    settings = data_settings(data_options)
    device, workers = start(batch_size, num_workers)
    source = open_source(data, settings)
    splits = {settings.split: find_split(source, settings.split)} if settings.split else source.splits
    encoder = Encoder.load(os.fspath(model), settings, image_size, device)
    extract = Extractor(
        encoder.prepare.reader, [encoder.prepare], lambda inputs: [encoder(inputs[0], pooling)], batch_size, workers
    )

    unreadable = UnreadableFiles(settings.max_unreadable)
    batches = _batches(splits, extract, unreadable)
    embeddings = None
    if path is None:
        embeddings = _collect(list(batches))
    elif PartialState().is_main_process:
        write_features(batches, path)
        say(f"Wrote {path}" + ("" if path.suffix == ".parquet" else f" and {index_path(path)}"))
    else:
        for _ in batches:
            pass
    name_unreadable(unreadable)
    return embeddings


def _batches(
    splits: dict[str, Split], extract: Extractor, unreadable: UnreadableFiles
) -> Iterator[tuple[Columns, np.ndarray]]:
    labelled = any(split.labels if isinstance(split, ImageSet) else split.head(16).labels for split in splits.values())
    nothing_yet = True
    for name, split in splits.items():
        failures = UnreadableFiles(unreadable.max_share)
        for batch in extract(split, failures, name if len(splits) > 1 else "Embedding"):
            columns: Columns = {"id": batch.ids}
            columns |= {"label": batch.labels} if labelled else {}
            columns |= {"split": [name] * len(batch.ids)} if len(splits) > 1 else {}
            nothing_yet = False
            yield columns, batch.features[0]
        unreadable.reasons |= failures.reasons
    if nothing_yet:
        raise unreadable.error("None of the images can be read")


def _collect(batches: list[tuple[Columns, np.ndarray]]) -> Embeddings:
    joined = {name: [value for columns, _ in batches for value in columns[name]] for name in batches[0][0]}
    return Embeddings(joined["id"], joined.get("label"), np.concatenate([features for _, features in batches]))
