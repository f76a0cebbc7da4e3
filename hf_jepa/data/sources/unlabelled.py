"""Taking the labels off a source, for `data.label_column: off`."""

from collections.abc import Iterator
from functools import partial

from ..image_set import Item, Subset
from ..settings import DataSettings
from ..streams import Shard, Stream
from .source import Source, Split


def with_wanted_labels(source: Source, settings: DataSettings) -> Source:
    if settings.ignores_labels:
        source.splits = {name: _unlabelled(split) for name, split in source.splits.items()}
    return source


def _unlabelled(split: Split) -> Split:
    if isinstance(split, Stream):
        return Stream([partial(_unlabelled_items, shard) for shard in split.shards])
    images = Subset(split, range(len(split)))
    images.labels = None
    return images


def _unlabelled_items(shard: Shard) -> Iterator[Item]:
    return (item._replace(label=None) for item in shard())
