"""The rows of a `datasets` data set: on the Hub, in Parquet, saved to disk or handed over in Python."""

import glob
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import HoldsVideos, UsageError, first_line
from ..settings import DataSettings
from ..streams import Stream
from ..table import TRAIN, UNLABELLED, Fetched, Item, SampleTable, label_name
from .columns import MASK_NAMES, Columns, find_column, media_names, names_only_videos, plain_name
from .files import File, Listing, files_root, is_url
from .lists import with_captions_merged
from .source import HELD_OUT, SPLIT_WORDS, MissingColumn, Parts, Source, in_split

STREAMED_ROWS_LOOKED_AT = 1000


def hub_rows(repo_id: str, source: Source) -> Parts:
    settings, source.public_name, source.hub_id = source.settings, repo_id, repo_id
    options = {"name": settings.config, "revision": settings.revision, "streaming": settings.streaming}
    failure = f"{repo_id} does not exist as a folder, and cannot be opened as a Hub data set"
    return dataset_rows(
        _load(source, repo_id, failure, lambda datasets: datasets.load_dataset(repo_id, **options)), source
    )


def saved_rows(path: Path, source: Source) -> Parts:
    def load(datasets: Any) -> Any:
        if folders := _saved_splits(path):
            return {folder.name: datasets.load_from_disk(str(folder)) for folder in folders}
        return datasets.load_from_disk(str(path))

    source.public_name = "a local data set"
    source.opened_from.append((path, Listing.of_folder(path, source).names))
    return dataset_rows(_load(source, str(path), f"Cannot open {path}", load), source, path)


def parquet_rows(files: list[str], source: Source) -> Parts:
    patterns = [file if is_url(file) else glob.escape(file) for file in files]
    options = {"data_files": patterns, "split": TRAIN, "streaming": source.settings.streaming}
    failure = f"Cannot read {files[0]} as Parquet"
    loaded = _load(source, tuple(files), failure, lambda datasets: datasets.load_dataset("parquet", **options))
    return dataset_rows(loaded, source, Path(files[0]).parent)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or _is_saved_split(path) or bool(_saved_splits(path))


def _is_saved_split(path: Path) -> bool:
    return all((path / name).exists() for name in ("state.json", "dataset_info.json"))


def _saved_splits(path: Path) -> list[Path]:
    """The split subfolders of `path`, if each split was saved on its own and not as a `DatasetDict`."""
    if (path / "dataset_dict.json").exists():
        return []
    return [path / name for name in SPLIT_WORDS if _is_saved_split(path / name)]


def _load(source: Source, key: Hashable, failure: str, load: Callable[[Any], Any]) -> Any:
    # Otherwise `datasets` reports every load, of local files too, to a download counter.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    try:
        return source.listed(key, lambda: load(datasets))
    except Exception as error:
        raise UsageError(f"{failure}: {first_line(error)}") from error


def dataset_rows(loaded: Any, source: Source, root: Path = Path()) -> Parts:
    """The rows of a loaded `datasets` object. File paths in its columns are relative to `root`."""
    import datasets

    parts = Parts()
    for name, dataset in (loaded if isinstance(loaded, dict) else {TRAIN: loaded}).items():
        is_stream = isinstance(dataset, datasets.IterableDataset)
        dataset = dataset._resolve_features() if is_stream else dataset
        schema = _Schema.find(dataset, source, files_root(source.settings, root), may_have_splits=name == TRAIN)
        for column in filter(None, (schema.image, schema.mask)):
            if isinstance(feature := dataset.features[column], datasets.Image | datasets.Video):
                dataset = dataset.cast_column(column, type(feature)(decode=False))
        if is_stream:
            parts.append(replace(_stream(dataset, schema, source), split=str(name)))
        elif name == TRAIN:
            parts.append(with_usable_splits(_table(dataset, schema, source.settings), schema.columns, source))
        else:
            parts.append(in_split(_table(dataset, schema, source.settings), str(name)))
    return parts


def with_usable_splits(table: SampleTable, columns: Columns, source: Source) -> SampleTable:
    """A data set's column of splits counts only if it names the training split, or a held-out one among others."""
    named = set(splits := table.columns["split"])
    if TRAIN in named or (len(named) > 1 and not named.isdisjoint(HELD_OUT)):
        source.note_unknown_splits([table := table.with_columns(split=(split or "no split" for split in splits))])
        return table
    if len(named) > 1:
        source.notes.append(f"The column {columns.split} is not used, because it names no train, validation or test.")
    return in_split(table, TRAIN)


@dataclass(frozen=True)
class _Schema:
    """What a data set's columns hold, by their types and names."""

    features: dict[str, Any]
    image: str
    mask: str | None
    columns: Columns
    root: Path
    settings: DataSettings

    @classmethod
    def find(cls, dataset: Any, source: Source, root: Path, may_have_splits: bool) -> "_Schema":
        import datasets

        settings, features = source.settings, dict(dataset.features)

        def typed(kind: type, role: str, but: str | None) -> str | None:
            names = [name for name, feature in features.items() if isinstance(feature, kind) and name != but]
            if getattr(settings, f"{role}_column") or (role == "label" and "label" in names):
                return None  # It is found by its name.
            if len(names) > 1:
                raise UsageError(
                    f"Several columns hold {role}s: {', '.join(names)}. Choose one with --data.{role}_column."
                )
            return next(iter(names), None)

        pictures = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
        others = [name for name in pictures if plain_name(name) != plain_name(settings.image_column or "")]
        mask_names = (plain_name(settings.mask_name or "mask"), *MASK_NAMES, "label")
        mask = find_column(others, None, mask_names, "") if len(pictures) > 1 else None
        names = [name for name in features if name != mask]
        has_videos = any(isinstance(feature, datasets.Video) for feature in features.values())
        image = typed(datasets.Video if has_videos and settings.is_video else datasets.Image, "image", but=mask)
        image = image or find_column(names, settings.image_column, media_names(settings), "image_column")
        if image is None and not settings.is_video and (has_videos or names_only_videos(names)):
            raise HoldsVideos("The data set holds videos.")
        if image is None:
            raise UsageError(
                f"No column holds {settings.noun}. Name one of {', '.join(names)} with --data.image_column."
            )

        names.remove(image)
        columns = Columns.find(
            names, settings, source.notes.append, partial(_cells, dataset) if may_have_splits else None
        )
        if label := typed(datasets.ClassLabel, "label", but=columns.split):
            columns = replace(columns, labels=(label,))
        single = [name for name in names if isinstance(features[name], datasets.ClassLabel | datasets.Value)]
        if len(columns.labels) == 1 and (label := columns.labels[0]) not in single:
            if not settings.label_column and settings.has_classes:  # It may list the classes of boxes.
                columns = replace(columns, labels=())
            elif not isinstance(getattr(features[label], "feature", None), datasets.ClassLabel | datasets.Value):
                raise MissingColumn(f"data.label_column: {label} must hold one label in each row, or a list of them.")
        source.notes += columns.note_unused("the data set", single, settings)
        if not (columns.labels or settings.ignores_labels) and (lists := sorted({*names} - {*single, *columns.used})):
            source.notes.append(
                f"Columns that hold more than one class in a row are not used: {', '.join(lists)}. For tags, name one "
                "with --data.label_column."
            )
        return cls(features, image, mask, columns, root, settings)

    @property
    def label_feature(self) -> Any:
        return self.features[self.columns.labels[0]] if len(self.columns.labels) == 1 else None

    def item(self, id: str | int, fetch: Callable[[], Any], record: dict[str, Any], mask: Any = None) -> Item:
        if split := self.columns.split:
            record[split] = _text(self.features[split], record[split])
        if feature := self.label_feature:
            value = record[label := self.columns.labels[0]]
            if isinstance(value, list):
                names = getattr(feature.feature, "names", None)
                tags = [names[tag] for tag in value if tag != UNLABELLED] if names else value
                record[label] = label_name(tags[0]) if len(tags) == 1 else json.dumps(tags)
            else:
                record[label] = _text(feature, value)
        return self.columns.item(id, fetch, record, mask)

    def stored(self, cell: Any) -> Any:
        if _is_array(cell):  # Nested lists have lost the array's dtype.
            element = self.features[self.image]
            while hasattr(element, "feature"):
                element = element.feature
            return np.array(cell, dtype=getattr(element, "dtype", None))
        if isinstance(cell, list):  # a video, frame by frame
            return [self.stored(frame) for frame in cell]
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        return File(self.root, cell, self.settings.is_video)() if isinstance(cell, str) else cell


@dataclass(slots=True)
class _Cell:
    """An `Item.fetch` for a row of a data set that has one column."""

    dataset: Any
    schema: _Schema
    row: int

    def __call__(self) -> Any:
        [cell] = self.dataset[self.row].values()
        return self.schema.stored(cell)


def _table(dataset: Any, schema: _Schema, settings: DataSettings) -> SampleTable:
    values = {name: _arrow(dataset, name)[:][name].to_pylist() for name in schema.columns.used}
    images = dataset.select_columns(schema.image).with_format(None)
    masks: list[_Cell | None] = [None] * len(dataset)
    if schema.mask:
        cells = dataset.select_columns(schema.mask).with_format(None)
        are_given = (cell.is_valid for batch in _arrow(dataset, schema.mask).iter(1024) for cell in batch[0])
        masks = [_Cell(cells, schema, row) if is_given else None for row, is_given in enumerate(are_given)]
    rows = (
        schema.item(row, _Cell(images, schema, row), {name: values[name][row] for name in values}, masks[row])
        for row in range(len(dataset))
    )
    table = _without_minus_one(SampleTable.of(rows, getattr(schema.label_feature, "names", None)), settings)
    return (
        with_captions_merged(table, _identities(dataset, schema.image), settings) if schema.columns.captions else table
    )


def _stream(dataset: Any, schema: _Schema, source: Source) -> Stream:
    if schema.columns.split:
        source.notes.append(
            f"Rows whose {schema.columns.split} is validation or test are left out of the stream. To score on them, "
            "do not stream it."
        )
    dataset = dataset.select_columns([schema.image, *schema.columns.used])
    feature = getattr(schema.label_feature, "feature", schema.label_feature)
    shards = [partial(_shard, dataset, index, schema) for index in range(dataset.num_shards)]
    return Stream(shards, getattr(feature, "names", ()))


def _shard(dataset: Any, index: int, schema: _Schema) -> Iterator[Item]:
    number = 0
    for record in dataset.shard(dataset.num_shards, index):
        cell = record[schema.image]
        in_memory = cell.get("bytes") if isinstance(cell, dict) else schema.stored(cell) if _is_array(cell) else cell
        is_elsewhere = in_memory is None or isinstance(in_memory, str | list)
        fetch = partial(schema.stored, cell) if is_elsewhere else Fetched(in_memory)
        item = schema.item(f"shard {index}, row {number}", fetch, dict(record))
        if item.split not in HELD_OUT:
            number += 1
            yield item._replace(label=None) if item.label == "-1" and schema.settings.has_classes else item


def _arrow(dataset: Any, column: str) -> Any:
    return dataset.select_columns(column).with_format("arrow")


def _cells(dataset: Any, column: str) -> list[str | None]:
    """The text of each cell of `column`, or of the first few in a stream."""
    if hasattr(dataset, "__len__"):
        cells = _arrow(dataset, column)[:][column].to_pylist()
    else:
        cells = [row[column] for row in dataset.select_columns(column).take(STREAMED_ROWS_LOOKED_AT)]
    return [_text(dataset.features[column], cell) for cell in cells]


def _text(feature: Any, cell: Any) -> str | None:
    """A cell as text. A `ClassLabel` stores the number of its name."""
    if names := getattr(feature, "names", None):
        return None if cell is None or cell == UNLABELLED else names[cell]
    return label_name(cell)


def _without_minus_one(table: SampleTable, settings: DataSettings) -> SampleTable:
    """Among classes, -1 stands for no label. Among measurements it is one of them."""
    labels = table.labels
    if not labels or labels.are_declared or "-1" not in labels.names or settings.label_type == "regression":
        return table
    if not settings.is_set("label_type") and any("." in name for name in labels.names):
        return table
    return table.with_labels(None if label == "-1" else label for label in table.all_labels())


def _identities(dataset: Any, column: str) -> list[Any]:
    """A key for each row, equal for rows of the same file. Only files of equal length and last bytes are hashed."""
    import pyarrow as pa

    def contents() -> Iterator[Any]:
        for batch in _arrow(dataset, column).iter(1024):
            for cell in batch[column]:
                if isinstance(cell, pa.StructScalar) and cell.is_valid and "bytes" in cell:
                    cell = cell["bytes"] if cell["bytes"].is_valid else cell["path"]
                is_file = isinstance(cell, pa.BinaryScalar) and cell.is_valid  # Text is a kind of binary.
                yield cell.as_buffer() if is_file else None

    rough = [row if file is None else (len(file), bytes(file[-64:])) for row, file in enumerate(contents())]
    counts = Counter(rough)
    return [
        key if counts[key] == 1 else hashlib.sha256(file).digest() for key, file in zip(rough, contents(), strict=True)
    ]


def _is_array(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], list)
