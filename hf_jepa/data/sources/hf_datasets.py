"""Images in a `datasets` data set: on the Hub, in Parquet, saved to disk or handed over in Python."""

import glob
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import HoldsVideos, UsageError, first_line
from ..image_set import UNLABELLED, ImageSet, Item, Labels, Subset, label_name
from ..settings import DataSettings
from ..streams import Fetched, Stream
from .annotations import Annotations, merged_rows
from .columns import (
    LABEL_NAMES,
    MASK_NAMES,
    MissingColumn,
    find_column,
    find_split_column,
    flag_columns,
    media_names,
    names_only_videos,
    plain_name,
    tags_in,
    unused_columns,
)
from .files import fetch_file, fetch_video, files_root, is_url
from .source import Source, Split
from .splits import HELD_OUT, SPLIT_WORDS, TRAIN, divide_by_column, split_in_cell, unknown_splits

STREAMED_ROWS_LOOKED_AT = 1000


def open_hub_dataset(repo_id: str, settings: DataSettings) -> Source:
    options = {"name": settings.config, "revision": settings.revision, "streaming": settings.streaming}
    failure = f"{repo_id} does not exist as a folder, and cannot be opened as a Hub data set"
    loaded = _load(failure, lambda datasets: datasets.load_dataset(repo_id, **options))
    notes: list[str] = []
    return Source(splits_of(loaded, settings, notes), repo_id, repo_id, notes=notes)


def open_saved_dataset(path: Path, settings: DataSettings) -> Source:
    def load(datasets: Any) -> Any:
        if folders := _saved_splits(path):
            return {folder.name: datasets.load_from_disk(str(folder)) for folder in folders}
        return datasets.load_from_disk(str(path))

    loaded = _load(f"Cannot open {path}", load)
    notes: list[str] = []
    return Source(splits_of(loaded, settings, notes, path), "a local data set", notes=notes)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or _is_saved_split(path) or bool(_saved_splits(path))


def _is_saved_split(path: Path) -> bool:
    return all((path / name).exists() for name in ("state.json", "dataset_info.json"))


def _saved_splits(path: Path) -> list[Path]:
    """The split subfolders of `path`, if each split was saved on its own and not as a `DatasetDict`."""
    if (path / "dataset_dict.json").exists():
        return []
    return [path / name for name in SPLIT_WORDS if _is_saved_split(path / name)]


def open_parquet(files: list[str], settings: DataSettings, notes: list[str]) -> dict[str, Split]:
    patterns = [file if is_url(file) else glob.escape(file) for file in files]
    options = {"data_files": patterns, "split": "train", "streaming": settings.streaming}
    loaded = _load(f"Cannot read {files[0]} as Parquet", lambda datasets: datasets.load_dataset("parquet", **options))
    return splits_of(loaded, settings, notes, Path(files[0]).parent)


def splits_of(loaded: Any, settings: DataSettings, notes: list[str], root: Path = Path()) -> dict[str, Split]:
    """Convert a loaded `datasets` object to splits, and add to `notes` what is not used.

    File paths in its columns are relative to `root`.
    """
    import datasets

    splits: dict[str, Split] = {}
    for name, dataset in (loaded if isinstance(loaded, dict) else {"train": loaded}).items():
        streamed = isinstance(dataset, datasets.IterableDataset)
        dataset = dataset._resolve_features() if streamed else dataset
        split_column = find_split_column(dataset.features, partial(_split_cells, dataset)) if name == TRAIN else None
        columns = _Columns.find(dataset.features, settings, files_root(settings, root), split_column)
        if isinstance(feature := dataset.features[columns.image], datasets.Image | datasets.Video):
            dataset = dataset.cast_column(columns.image, type(feature)(decode=False))
        if columns.mask:
            dataset = dataset.cast_column(columns.mask, datasets.Image(decode=False))
        if not columns.labels:
            taken = (columns.image, columns.mask, columns.group, split_column, *columns.annotations.columns)
            notes += _label_notes(dataset.features, taken, settings)
        if streamed:
            if split_column:
                is_trained = partial(_is_not_held_out, dataset.features[split_column])
                dataset = dataset.filter(is_trained, input_columns=split_column)
                notes.append(
                    f"Rows whose {split_column} is validation or test are left out of the stream. To score on them, "
                    "do not stream it."
                )
            used = filter(None, (columns.image, *columns.labels, *columns.annotations.columns))
            dataset = dataset.select_columns(list(dict.fromkeys(used)))
            splits[str(name)] = Stream(
                [partial(_shard, dataset, index, columns) for index in range(dataset.num_shards)],
                columns.class_names or columns.tag_names or (),
            )
        else:
            images: ImageSet = DatasetImages(dataset, columns)
            values = _split_cells(dataset, split_column) if split_column else []
            if images.descriptions and not settings.relevance:  # A relevance matrix needs the rows unmerged.
                keys = list(zip_longest(_identities(dataset, columns.image), map(str, values)))
                rows = np.flatnonzero(merged_rows(images, keys))
                images, values = Subset(images, rows), values and [values[row] for row in rows]
            splits[str(name)] = images
            named = set(map(split_in_cell, set(values)))
            if TRAIN in named or (len(named) > 1 and not named.isdisjoint(HELD_OUT)):
                own = divide_by_column(images, [value or "no split" for value in values], Counter())
                del splits[TRAIN]
                splits = own | splits
                notes += unknown_splits(own)
            elif len(named) > 1:
                notes.append(f"The column {split_column} is not used, because it names no train, validation or test.")
    return splits


def _label_notes(features: dict[str, Any], taken: tuple[str | None, ...], settings: DataSettings) -> list[str]:
    """Say why a data set has no labels, where some of its columns might hold them."""
    import datasets

    single = [name for name, feature in features.items() if isinstance(feature, datasets.ClassLabel | datasets.Value)]
    others = [name for name in features if name not in (*single, *taken) and not settings.ignores_labels]
    unusable = [
        f"Columns that hold more than one class in a row are not used: {', '.join(others)}. For tags, name one with "
        "--data.label_column."
    ] * bool(others)
    return unused_columns("the data set", single, taken, settings) + unusable


def _split_cells(dataset: Any, column: str) -> list[str | None]:
    """The text of each cell of `column`, or of the first few in a stream."""
    is_whole = hasattr(dataset, "__len__")
    feature = dataset.features[column]
    cells = (
        _values(dataset, column)
        if is_whole
        else [row[column] for row in dataset.select_columns(column).take(STREAMED_ROWS_LOOKED_AT)]
    )
    return [_text(feature, cell) for cell in cells]


def _text(feature: Any, cell: Any) -> str | None:
    """A cell as text. A `ClassLabel` stores the number of its name."""
    names = getattr(feature, "names", None)
    return label_name(dict(enumerate(names)).get(cell) if names else cell)


def _is_not_held_out(feature: Any, split: Any) -> bool:
    return split_in_cell(_text(feature, split)) not in HELD_OUT


def _values(dataset: Any, column: str) -> list[Any]:
    return dataset.select_columns(column).with_format("arrow")[:][column].to_pylist()


def _identities(dataset: Any, column: str) -> list[Any]:
    """A key for each row, equal for rows of the same file. Only files of equal length and last bytes are hashed."""
    import pyarrow as pa

    def contents() -> Iterator[Any]:
        for batch in dataset.select_columns(column).with_format("arrow").iter(1024):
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


@dataclass(frozen=True)
class _Columns:
    image: str
    mask: str | None
    labels: list[str]  # the one of labels, or one for each tag
    group: str | None
    class_names: list[str] | None
    tag_names: list[str] | None  # if a label is a list of their numbers
    is_regression: bool
    root: Path
    annotations: Annotations
    is_video: bool
    dtype: str | None  # of the images, if they are arrays

    @classmethod
    def find(cls, features: dict[str, Any], settings: DataSettings, root: Path, split: str | None) -> "_Columns":
        import datasets

        def by_type_or_name(kind: type, named: str | None, usual: tuple[str, ...], role: str) -> str | None:
            typed = [name for name, feature in features.items() if isinstance(feature, kind) and name != split]
            if named is None and len(typed) > 1:
                if role == "label" and "label" in typed:
                    return "label"
                raise UsageError(
                    f"Several columns hold {role}s: {', '.join(typed)}. Choose one with --data.{role}_column."
                )
            return typed[0] if typed and named is None else find_column(features, named, usual, f"{role}_column")

        has_videos = settings.is_video and any(isinstance(feature, datasets.Video) for feature in features.values())
        kind = datasets.Video if has_videos else datasets.Image
        pictures = [name for name, feature in features.items() if isinstance(feature, datasets.Image)]
        mask = find_column(pictures, None, (*MASK_NAMES, "label"), "") if len(pictures) > 1 else None
        mask = (
            None if mask and settings.image_column and plain_name(mask) == plain_name(settings.image_column) else mask
        )
        features = {name: feature for name, feature in features.items() if name != mask}
        image = by_type_or_name(kind, settings.image_column, media_names(settings), "image")
        if image is None and settings.reads_captions and names_only_videos(features):
            raise HoldsVideos("The data set holds videos. Pass --data.media video.")
        if image is None:
            raise UsageError(
                f"No column holds {settings.noun}. Name one of {', '.join(features)} with --data.image_column."
            )
        flags = flag_columns(features, settings)
        label = None if flags else by_type_or_name(datasets.ClassLabel, settings.label_column, LABEL_NAMES, "label")
        tag = getattr(features[label], "feature", None) if label else None
        if label and not isinstance(features[label], datasets.ClassLabel | datasets.Value):
            if not settings.label_column and settings.has_classes:  # It may list the classes of boxes.
                label = None
            elif not isinstance(tag, datasets.ClassLabel | datasets.Value):
                raise MissingColumn(f"data.label_column: {label} must hold one label in each row, or a list of them.")
        group = find_column(features, settings.group_column, (), "group_column")
        class_names = getattr(features[label], "names", None) if label else None
        element = features[image]
        while hasattr(element, "feature"):
            element = element.feature
        annotations = Annotations.find(features, settings)
        return cls(
            image,
            mask,
            [label] if label else flags,
            group,
            class_names,
            getattr(tag, "names", None),
            settings.label_type == "regression",
            root,
            annotations,
            settings.is_video,
            getattr(element, "dtype", None),
        )

    def stored(self, cell: Any) -> Any:
        if _is_array(cell):  # Nested lists have lost the array's dtype.
            return np.array(cell, dtype=self.dtype)
        if isinstance(cell, list):  # a video, frame by frame
            return [self.stored(frame) for frame in cell]
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        return (fetch_video if self.is_video else fetch_file)(cell, self.root) if isinstance(cell, str) else cell

    def label_of(self, row: Mapping[str, Any]) -> str | None:
        if len(self.labels) != 1:
            return tags_in({column: row[column] for column in self.labels})
        value = row[self.labels[0]]
        if isinstance(value, list):
            tags = [self.tag_names[tag] for tag in value if tag != UNLABELLED] if self.tag_names else value
            return label_name(tags[0]) if len(tags) == 1 else json.dumps(tags)
        if value is None or (value == UNLABELLED and not self.is_regression):
            return None
        return self.class_names[value] if self.class_names else label_name(value)


class DatasetImages(ImageSet):
    def __init__(self, dataset: Any, columns: _Columns) -> None:
        values = partial(_values, dataset)
        self.columns = columns
        if columns.class_names:
            ids = [UNLABELLED if value is None else value for value in values(columns.labels[0])]
            self.labels = Labels(np.array(ids, dtype=np.int64), columns.class_names, are_declared=True)
        elif columns.labels:
            rows = zip(*map(values, columns.labels), strict=True)
            self.labels = Labels.from_values(
                columns.label_of(dict(zip(columns.labels, row, strict=True))) for row in rows
            )
        self.groups = Labels.from_values(values(columns.group)) if columns.group else None
        columns.annotations.attach(self, {name: values(name) for name in columns.annotations.columns})
        self.rows = dataset.select_columns(columns.image).with_format(None)
        if columns.mask:
            cells = dataset.select_columns(columns.mask)
            are_given = (cell.is_valid for batch in cells.with_format("arrow").iter(1024) for cell in batch[0])
            fetch = partial(_mask_at, cells.with_format(None), columns)
            self.masks = [partial(fetch, row) if is_given else None for row, is_given in enumerate(are_given)]

    def __len__(self) -> int:
        return len(self.rows)

    def fetch(self, index: int) -> Any:
        return self.columns.stored(self.rows[index][self.columns.image])


def _mask_at(cells: Any, columns: _Columns, row: int) -> Any:
    return columns.stored(cells[row][columns.mask])


def _is_array(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], list)


def _shard(dataset: Any, index: int, columns: _Columns) -> Iterator[Item]:
    for row_number, row in enumerate(dataset.shard(dataset.num_shards, index)):
        cell = row[columns.image]
        in_memory = cell.get("bytes") if isinstance(cell, dict) else columns.stored(cell) if _is_array(cell) else cell
        fetch: Callable[[], Any] = (
            partial(columns.stored, cell)
            if in_memory is None or isinstance(in_memory, str | list)
            else Fetched(in_memory)
        )
        label, annotations = columns.label_of(row), columns.annotations
        yield Item(
            f"shard {index}, row {row_number}", label, fetch, annotations.span(row), annotations.description(row)
        )


def _load(failure: str, load: Callable[[Any], Any]) -> Any:
    # Otherwise `datasets` reports every load, of local files too, to a download counter.
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    try:
        return load(datasets)
    except Exception as error:
        raise UsageError(f"{failure}: {first_line(error)}") from error
