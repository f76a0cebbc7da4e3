"""Taking the labels off a source, for `data.label_column: off`, or rewriting them in the form of their type."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ...common.errors import UsageError
from ..image_set import UNLABELLED, Item, Labels, Subset
from ..settings import DataSettings
from ..streams import Shard, Stream
from .source import Source, Split

Rewrite = Callable[[str], str | None]


def with_wanted_labels(source: Source, settings: DataSettings) -> Source:
    if rewrite := _no_label if settings.ignores_labels else settings.label_format:
        source.splits = {name: _rewritten(split, rewrite) for name, split in source.splits.items()}
    return source


def _no_label(label: str) -> None:
    return None


def _rewritten(split: Split, rewrite: Rewrite) -> Split:
    if isinstance(split, Stream):
        return Stream(
            [partial(_rewritten_items, shard, rewrite) for shard in split.shards],
            () if rewrite is _no_label else split.class_names,
        )
    images = Subset(split, range(len(split)))
    images.labels = None
    if labels := split.labels:
        with suppress(*[UsageError] * labels.are_declared):  # A folder's name need not be a label.
            by_name = Labels.from_values(map(rewrite, labels.names), labels.are_declared)
            images.labels = by_name and replace(by_name, ids=np.append(by_name.ids, UNLABELLED)[labels.ids])
    return images


def _rewritten_items(shard: Shard, rewrite: Rewrite) -> Iterator[Item]:
    return (item._replace(label=item.label and rewrite(item.label)) for item in shard())
