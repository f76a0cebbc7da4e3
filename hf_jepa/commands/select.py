"""`hf-jepa select`: the samples that are most worth labelling."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..common.console import say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..data.formats import UnreadableFiles
from ..data.rng import Purpose, generator
from ..data.settings import OFF
from ..data.sources.overlap import shared_rows
from ..data.table import TRAIN, Item, SampleTable
from ..evaluation.features.extraction import report_unreadable
from ..evaluation.features.representatives import representatives
from ..pretrained.video_encoder import VideoViews
from .frozen_model import FeatureOptions, FrozenModel
from .labelled_data import check_namesakes, open_labelled_sources
from .options import SELECT_FLAGS
from .shared import named_samples, open_source, whole

MAX_COUNT, MAX_CANDIDATES = 2000, 20_000
ROWS_AT_ONCE, ROUNDING = 512, 1e-4


def select(
    model: Place,
    data: Any,
    out: Place | None = None,
    *,
    count: int = 30,
    train: Any = None,
    pooling: str | None = None,
    image_size: int | None = None,
    num_frames: int | None = None,
    time_pooling: str | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> list[str | int]:
    """Choose `count` samples of `data` that together stand for all of it, and return their ids, the most typical first.

    `out` is a CSV file with an empty `label` beside each. Once that is filled in, `predict` takes it as `train`.
    `train` has the labels so far. The new samples then come from what those do not cover.
    """
    if not 1 <= count <= MAX_COUNT:
        raise UsageError(f"count must be from 1 to {MAX_COUNT:,}.")
    if pooling == "dense":
        raise UsageError("Samples are chosen by one vector each, so select cannot take the pooling `dense`.")
    outputs = Outputs()
    path = None if out is None else outputs.add_file(out, "--out", [".csv"])
    if path and path.exists() and not _is_empty_form(path):
        raise UsageError(f"{path} has been filled in, and would be lost. Choose another --out.")
    views = VideoViews(num_frames=num_frames, time_pooling=time_pooling)
    options = FeatureOptions(pooling, image_size, batch_size, num_workers, bf16, views)
    frozen = FrozenModel.for_data(model, [data, train], outputs, data_options, SELECT_FLAGS, options)
    candidates, labelled = _open(data, train, frozen, outputs)
    if count > len(candidates):
        raise UsageError(f"count is {count:,}, and only {len(candidates):,} samples are left to choose from.")

    items, features = _features(_at_most(candidates, "unlabelled"), frozen, "Embedding")
    known = _features(_at_most(labelled, "labelled"), frozen, "Labelled")[1] if len(labelled) else features[:0]
    distinct = _without_copies(features, known)
    if count > len(distinct):
        raise UsageError(f"count is {count:,}, and only {len(distinct):,} readable samples are no copies of others.")
    chosen = [items[distinct[row]] for row in representatives(features[distinct], count, known)]
    if path:
        _write(outputs, path, chosen)
    return [item.name if item.span else item.id for item in chosen]


def _open(data: Any, train: Any, frozen: FrozenModel, outputs: Outputs) -> tuple[SampleTable, SampleTable]:
    """The samples to choose from, and those that have labels."""
    settings = frozen.settings
    own = settings.model_copy(update={} if train is None else {"label_column": OFF})
    source = open_source(data, own, outputs, takes_features=True)
    settings.expect(own.media, "this command")
    split = whole(source.split(settings.split or TRAIN), "select")
    name = next(name for name, each in source.splits.items() if each is split)
    if others := [other for other in source.splits if other != name]:
        say(f"Note: the samples are chosen from the split {name}, and not from {' or '.join(others)}.")
    candidates = named_samples(source, [name])
    if train is None:
        frozen.check_feature_files()
        return _by_own_labels(candidates)

    [given] = open_labelled_sources([train], settings, outputs, known=source)
    table = whole(given.split(TRAIN), "select")
    if not len(table.labelled_rows()):
        raise UsageError(f"{given.location} has no labels yet. Fill it in, or leave --train out.")
    frozen.check_feature_files()
    check_namesakes(labelled := table.take(table.labelled_rows()), source, frozen)
    return candidates.without(list(shared_rows(candidates, labelled))), labelled


def _by_own_labels(samples: SampleTable) -> tuple[SampleTable, SampleTable]:
    """A table among the samples may label some. Folders need not be classes, so they count only as `train`."""
    rows = samples.labelled_rows()
    if samples.labels and not samples.labels.are_declared and len(rows) < len(samples):
        say(f"{len(rows):,} samples have a label, so the new ones come from what those do not cover.")
        return samples.without(rows), samples.take(rows)
    if len(samples.class_names()) > 1:
        say("Note: the samples' own labels or folders are not looked at. Labels that count go in --train.")
    return samples, samples.take([])


def _at_most(samples: SampleTable, kind: str) -> SampleTable:
    if len(samples) <= MAX_CANDIDATES:
        return samples
    say(f"A random {MAX_CANDIDATES:,} of the {len(samples):,} {kind} samples are looked at.")
    return samples.take(np.sort(generator(0, Purpose.SUBSET).permutation(len(samples))[:MAX_CANDIDATES]))


def _features(samples: SampleTable, frozen: FrozenModel, title: str) -> tuple[list[Item], Tensor]:
    unreadable = UnreadableFiles(frozen.settings.max_unreadable)
    if not (batches := list(frozen.extractor(samples, unreadable, title))):
        raise unreadable.error(f"None of the {frozen.settings.noun} can be read")
    report_unreadable(unreadable)
    features = np.concatenate([batch.features[0] for batch in batches])
    return [item for batch in batches for item in batch.items], torch.from_numpy(features)


def _without_copies(features: Tensor, known: Tensor) -> list[int]:
    """The rows of `features` that repeat neither an earlier one nor one of `known`, apart from rounding."""
    both, rows = torch.cat([known, features]).double(), list[int]()
    for start in range(len(known), len(both), ROWS_AT_ONCE):
        part = both[start : start + ROWS_AT_ONCE]
        is_same = torch.cdist(part, both[: start + len(part)]) <= ROUNDING * part.norm(dim=1, keepdim=True)
        rows += (start - len(known) + (~is_same.tril(start - 1).any(dim=1)).nonzero()[:, 0]).tolist()
    return rows


def _is_empty_form(path: Path) -> bool:
    """Whether `path` is as this command wrote it. Anything else may hold hours of work."""
    header, _, rows = path.read_bytes().partition(b"\n")
    is_ours = header.strip() in (b"", b"id,label", b"id,start,end,label")
    return is_ours and all(row.endswith(b",") and row.count(b",") == header.count(b",") for row in rows.splitlines())


def _write(outputs: Outputs, path: Path, chosen: list[Item]) -> None:
    if not any(item.span for item in chosen):
        outputs.write_csv(path, ("id", "label"), ((item.id, "") for item in chosen))
    else:
        spans = [item.span or (0.0, math.inf) for item in chosen]
        rows = (
            (item.id, start, "" if end == math.inf else end, "")
            for item, (start, end) in zip(chosen, spans, strict=True)
        )
        outputs.write_csv(path, ("id", "start", "end", "label"), rows)
    say("Fill in its labels, and give it to `hf-jepa predict` as --train.")
