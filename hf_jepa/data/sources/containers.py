"""Several tables, archives or lists as one source."""

from collections import Counter
from pathlib import Path

from ...common.errors import UsageError
from ..image_set import ImageSet, Joined
from ..overlap import without_repeats
from ..settings import DataSettings
from ..streams import Stream
from .archives import TAR_SUFFIXES, ZIP_SUFFIXES, TarShard, open_archive
from .files import is_url
from .hf_datasets import open_parquet
from .lists import LIST_SUFFIXES, open_list
from .source import Source, Split
from .splits import (
    HELD_OUT,
    OUTSIDE_SPLITS,
    REPEATED,
    TRAIN,
    splits_of_files,
)

PARQUET_SUFFIXES = (".parquet", ".pq")
CONTAINER_SUFFIXES = (*TAR_SUFFIXES, *ZIP_SUFFIXES, *PARQUET_SUFFIXES)
MAX_NOTES = 5


def open_containers(files: dict[str, str], settings: DataSettings) -> Source:
    """Open tables, archives or lists, given as {name: path or URL}. Files named for a split make up that split."""
    named = splits_of_files(list(files))
    rest = None if TRAIN in named.values() else TRAIN
    skipped = Counter({OUTSIDE_SPLITS: sum((split or rest) is None for split in named.values())})
    parts: dict[str, list[tuple[str, Split]]] = {}
    notes: list[str] = []
    for split in dict.fromkeys(filter(None, (split or rest for split in named.values()))):
        members = {name: location for name, location in files.items() if (named[name] or rest) == split}
        if parquet := [members.pop(name) for name in list(members) if name.lower().endswith(PARQUET_SUFFIXES)]:
            for own_split, rows in open_parquet(parquet, settings, notes).items():
                parts.setdefault(own_split if split == TRAIN else split, []).append(("parquet", rows))
        for name, location in members.items():
            source = _open_container(name, location, settings, is_held_out=split in HELD_OUT)
            skipped += source.skipped
            notes += source.notes
            for own_split, images in source.splits.items():
                parts.setdefault(own_split if split == TRAIN else split, []).append((name, images))
    splits = {split: _joined(members, skipped, settings) for split, members in parts.items()}
    return Source(splits, "local tables or archives", skipped=skipped, notes=_first(notes))


def _first(notes: list[str]) -> list[str]:
    """The first few distinct `notes`, because each of a thousand shards may have its own."""
    notes = list(dict.fromkeys(notes))
    more = len(notes) - MAX_NOTES
    return notes[:MAX_NOTES] + [f"The other files have {more:,} more notes. Give one alone to see its own."] * (
        more > 0
    )


def _open_container(name: str, location: str, settings: DataSettings, is_held_out: bool) -> Source:
    if name.lower().endswith(TAR_SUFFIXES) and (settings.streaming or is_url(location)):
        return Source({TRAIN: Stream([TarShard(location, settings, is_held_out)])}, "")
    if is_url(location):
        raise UsageError(f"Only tar shards and Parquet can be read from a URL. Download {location} first.")
    return (open_list if name.lower().endswith(LIST_SUFFIXES) else open_archive)(Path(location), settings)


def _joined(parts: list[tuple[str, Split]], skipped: Counter[str], settings: DataSettings) -> Split:
    sets = [(name, part) for name, part in parts if isinstance(part, ImageSet)]
    if len(sets) == len(parts):
        whole = [part for _, part in sets]
        kept = whole if settings.reads_captions else without_repeats(whole)
        skipped[REPEATED] += sum(map(len, whole)) - sum(map(len, kept))
        return Joined.of([(name, part) for (name, _), part in zip(sets, kept, strict=True)])
    if sets:
        raise UsageError(f"{sets[0][0]} cannot be streamed. Give it as a source of its own, with data.weights.")
    return Stream([shard for _, part in parts if isinstance(part, Stream) for shard in part.shards])
