"""`hf-jepa search`: the samples that are most like given ones, or like each other."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import PartialState
from torch import Tensor
from torch.nn import functional as F

from ..common.console import progress_bar, say
from ..common.errors import UsageError
from ..common.outputs import Outputs, Place
from ..common.settings import listed
from ..data.formats import UnreadableFiles
from ..data.settings import OFF, DataSettings
from ..data.sources.source import Source
from ..evaluation.features.feature_files import write_features
from ..evaluation.features.gallery import FeatureFile
from ..evaluation.probes.knn import nearest_rows
from ..pretrained.video_encoder import VideoViews
from .duplicate_groups import duplicate_groups, quality
from .embed import embed_text
from .frozen_model import FeatureOptions, FrozenModel, splits_to_embed
from .options import SEARCH_FLAGS
from .shared import features_folder, named_samples, open_source, sample_name

DUPLICATE_SIMILARITY = 0.98
ROUNDING = 1e-6  # of a similarity, which must lose no copy
MAX_FOR_DUPLICATES, MAX_TOP = 1_000_000, 10_000
QUERIES_AT_ONCE = 2048
Queries = tuple[list[str | int], Tensor]  # their names and their features


class Match(NamedTuple):
    """A row of the result of `search`."""

    query: str | int
    id: str | int
    similarity: float  # the cosine between their features


def search(
    model: Place,
    data: Any,
    out: Place | None = None,
    *,
    like: Any = None,
    text: str | Sequence[str] | None = None,
    groups: Place | None = None,
    top: int = 10,
    min_similarity: float | None = None,
    pooling: str | None = None,
    image_size: int | None = None,
    num_frames: int | None = None,
    time_pooling: str | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    bf16: bool | None = None,
    **data_options: Any,
) -> list[Match]:
    """Find the `top` samples of `data` that are most like each of `like`, by an exact search. `out` is a CSV file.

    `data` is anything that `embed` takes, or a file that it wrote with the same model. `like` is a file, a folder, an
    image or a list of them. In its place, a dual encoder takes one or more sentences as `text`. With neither, the
    result is the pairs in `data` that reach `min_similarity`, by default 0.98. `groups` is a CSV file for those as
    groups, each with the sample to keep.
    """
    if not 1 <= top <= MAX_TOP or not -1 <= (min_similarity or 0) <= 1:
        raise UsageError(f"top must be from 1 to {MAX_TOP:,}, and min_similarity from -1 to 1.")
    if pooling == "dense":
        raise UsageError("A search compares one vector for each sample, so it cannot take the pooling `dense`.")
    if text is not None and (like is not None or pooling not in (None, "auto", "aligned")):
        raise UsageError("A search by text takes neither --like nor a --pooling other than aligned.")
    if groups is not None and (like is not None or text is not None):
        raise UsageError("--groups is for near-duplicates, so it takes neither --like nor --text.")
    outputs = Outputs()
    path = None if out is None else outputs.add_file(out, "--out", [".csv"])
    groups_path = None if groups is None else outputs.add_file(groups, "--groups", [".csv"])
    gallery, views = FeatureFile.find(data), VideoViews(None, 1, num_frames, time_pooling)
    options = FeatureOptions(pooling, image_size, batch_size, num_workers, bf16, views)
    frozen = FrozenModel.for_data(model, [gallery], outputs, data_options, SEARCH_FLAGS, options)
    settings = frozen.settings
    settings.label_column = OFF
    queries = None if text is None else _embed_texts(text, frozen, gallery)
    source = None if gallery else open_source(data, settings, outputs)
    splits = source and splits_to_embed(source, settings)
    sources = None if like is None else _open_queries(like, settings, outputs)
    if gallery and (gallery.spec or like is not None or text is not None):
        frozen.check_feature_files()
    if sources:
        queries = _embed_queries(sources, frozen, gallery)

    with ExitStack() as stack:
        if gallery is None:
            frozen.say_how_videos_are_read("To find moments, search the file that `embed --window_step` writes.")
            stored = stack.enter_context(features_folder()) / "features.parquet"
            write_features(frozen.batches(splits or {}), stored)
            gallery = FeatureFile.find(stored)
        assert gallery is not None
        if queries is None:
            least = DUPLICATE_SIMILARITY if min_similarity is None else min_similarity
            matches, paired = _duplicates(gallery, top, least)
            if groups_path:
                outputs.write_csv(groups_path, ("group", "id", "keep"), _grouped(gallery, paired, least, source))
        else:
            matches = [
                match
                for match in _nearest(gallery, *queries, top)
                if match.similarity >= (-2 if min_similarity is None else min_similarity)
            ]
    if path:
        outputs.write_csv(path, Match._fields, ((query, id, f"{similarity:.6f}") for query, id, similarity in matches))
    return matches


def _embed_texts(text: str | Sequence[str], frozen: FrozenModel, gallery: FeatureFile | None) -> Queries:
    frozen.saved.check_aligns_text("A search by text needs")
    if gallery and frozen.pooling != "aligned":
        raise UsageError(f"{gallery.path} was made with the pooling {frozen.pooling}. Embed again without --pooling.")
    embedded = embed_text(frozen.saved.name, text, bf16=frozen.bf16)
    assert embedded is not None
    _check_width(gallery, embedded.features, frozen)
    return embedded.ids, torch.from_numpy(embedded.features).to(frozen.device)


def _open_queries(like: Any, settings: DataSettings, outputs: Outputs) -> list[tuple[Any, Source]]:
    """Open each place in `like`, or all of it as one data set, whose place is then None."""
    if not (given := listed(like)):
        raise UsageError("like is empty. To find near-duplicates, leave it out.")
    own = settings.model_copy(update={"image_column": None, "root": None})
    if all(isinstance(each, str | os.PathLike) for each in given):
        sources = [(place, open_source(place, own, outputs)) for place in given]
    else:
        sources = [(None, open_source(like, own, outputs))]
    settings.expect(own.media, "this command")
    return sources


def _embed_queries(sources: list[tuple[Any, Source]], frozen: FrozenModel, gallery: FeatureFile | None) -> Queries:
    ids, features = list[str | int](), []
    for place, source in sources:
        is_one_file, splits = place is not None and Path(place).expanduser().is_file(), source.splits
        for name, split in splits.items():
            failures = UnreadableFiles(1)
            batches = list(frozen.extractor(split, failures))
            if failures.reasons:
                raise failures.error("A sample to search for cannot be read")
            items = [item for batch in batches for item in batch.items]
            own = [
                sample_name({"id": item.name if item.span else item.id, "split": len(splits) > 1 and name})
                for item in items
            ]
            if is_one_file and own == [Path(place).name]:
                own = [os.fspath(place)]
            elif len(sources) > 1:  # Two folders may have files of the same name.
                own = [f"{os.fspath(place).rstrip('/')}/{id}" for id in own]
            ids += own
            features += [batch.features[0] for batch in batches]
    _check_width(gallery, features[0], frozen)
    return ids, torch.from_numpy(np.concatenate(features)).to(frozen.device)


def _check_width(gallery: FeatureFile | None, queries: np.ndarray, frozen: FrozenModel) -> None:
    if gallery and queries.shape[1] != gallery.width:
        raise UsageError(
            f"{gallery.path} holds vectors of {gallery.width} values, and {frozen.saved.name} gives "
            f"{queries.shape[1]}. Give the model and the pooling that `embed` had."
        )


def _nearest(gallery: FeatureFile, ids: list[str | int], queries: Tensor, top: int) -> list[Match]:
    found = [nearest_rows(part, gallery.chunks(part.device), top) for part in queries.split(QUERIES_AT_ONCE)]
    similarities, numbers = (torch.cat(parts).tolist() for parts in zip(*found, strict=True))
    rows = gallery.rows(number for each in numbers for number in each)
    return [
        Match(query, sample_name(rows[number]), min(1.0, similarity))
        for query, own_similarities, own_numbers in zip(ids, similarities, numbers, strict=True)
        for similarity, number in zip(own_similarities, own_numbers, strict=True)
    ]


def _duplicates(gallery: FeatureFile, top: int, least: float) -> tuple[list[Match], dict[int, str | int]]:
    """Each pair once, the most alike first, and the names of their rows.

    A sample is paired with at most `top` of those that come before it.
    """
    if gallery.count > MAX_FOR_DUPLICATES:
        raise UsageError(
            f"Near-duplicates are found among up to {MAX_FOR_DUPLICATES:,} samples. Give --like, or fewer."
        )
    pairs = sorted(_pairs(gallery, top, least - ROUNDING), key=lambda pair: -pair[2])
    rows = gallery.rows(number for pair in pairs for number in pair[:2])
    say(f"{len(pairs):,} pairs among {gallery.count:,} samples have a similarity of {least:g} or more.")
    names = {number: sample_name(row) for number, row in rows.items()}
    return [Match(names[first], names[second], min(1.0, similarity)) for first, second, similarity in pairs], names


def _grouped(
    gallery: FeatureFile, paired: dict[int, str | int], least: float, source: Source | None
) -> list[tuple[int, str | int, int]]:
    """The one to keep has the most pixels, or else the largest file, or else the shortest name."""
    samples = named_samples(source) if source else None
    row_of = {name: row for row, name in enumerate(samples.names())} if samples else {}

    def rank(number: int) -> tuple[int, int, int, int]:
        name, pixels, size = str(paired[number]), 0, 0
        if source and samples and name in row_of:
            pixels, size = quality(samples.item(row_of[name]), source.settings)
        return -pixels, -size, len(name), number

    groups = duplicate_groups(gallery, paired, least - ROUNDING, rank)
    say(f"Of {len(groups):,} groups, {sum(map(len, groups)) - len(groups):,} samples repeat the one to keep.")
    return [(number, paired[row], int(row == group[0])) for number, group in enumerate(groups, 1) for row in group]


def _pairs(gallery: FeatureFile, top: int, least: float) -> Iterator[tuple[int, int, float]]:
    device, start = PartialState().device, 0
    with progress_bar(
        total=gallery.count * (gallery.count + 1) // 2, desc="Comparing", unit=" pairs", unit_scale=True
    ) as bar:
        for later in gallery.chunks(device):
            later, end = F.normalize(later, dim=1), start + len(later)
            best = later.new_full((len(later), min(top, gallery.count)), -torch.inf)
            best_rows, first = torch.zeros_like(best, dtype=torch.int64), 0
            for chunk in gallery.chunks(device):
                for earlier in F.normalize(chunk, dim=1).split(QUERIES_AT_ONCE):
                    similarity = later @ earlier.T
                    if first + len(earlier) > start:  # A row is compared only with those before it.
                        is_before = torch.ones_like(similarity, dtype=torch.bool).tril(start - first - 1)
                        similarity = similarity.where(is_before, -torch.inf)
                    hit = (similarity.amax(dim=1) >= least).nonzero()[:, 0]  # Few do, which spares the sorting.
                    values, rows = similarity[hit].topk(min(top, len(earlier)))
                    best[hit], kept = torch.cat([best[hit], values], dim=1).topk(best.shape[1])
                    best_rows[hit] = torch.cat([best_rows[hit], first + rows], dim=1).gather(1, kept)
                    first += len(earlier)
                if first >= end:
                    break
            found = best >= least
            yield from zip(
                best_rows[found].tolist(), (start + found.nonzero()[:, 0]).tolist(), best[found].tolist(), strict=True
            )
            bar.update((end * (end + 1) - start * (start + 1)) // 2)
            start = end
