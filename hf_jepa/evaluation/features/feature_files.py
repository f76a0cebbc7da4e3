"""Writing features to disk batch by batch, so that memory does not grow with their number."""

import csv
import json
import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...common.outputs import csv_cell
from ...data.sources.feature_files import CSV_PREFIX, SPEC_SUFFIX
from ...pretrained.feature_spec import FeatureSpec

ARRAY_SUFFIXES = (".npy", ".safetensors")
SUFFIXES = (".parquet", *ARRAY_SUFFIXES, ".csv")
SPEC_KEY = "hf_jepa"  # in the metadata of Parquet and safetensors
HEADER_BYTES = 256  # left free, and filled in when the number of rows is known
ROW_GROUP_BYTES = 32 * 2**20

Columns = dict[str, list[Any]]


def index_path(path: Path) -> Path:
    """Return the path of the CSV file with the ids and labels, for output formats that hold only numbers."""
    return path.with_name(f"{path.name}.ids.csv")


def spec_path(path: Path) -> Path:
    """Return the path of the JSON file with the spec, for output formats that have no metadata."""
    return path.with_name(path.name + SPEC_SUFFIX)


def files_beside(path: Path) -> list[Path]:
    beside = [index_path(path)] if path.suffix in ARRAY_SUFFIXES else []
    return [*beside, spec_path(path)] if path.suffix in (".npy", ".csv") else beside


def write_features(batches: Iterable[tuple[Columns, np.ndarray]], path: Path, spec: FeatureSpec | None = None) -> None:
    """Write batches of features and their spec to `path`, and to the `files_beside` it."""
    metadata = {SPEC_KEY: spec.to_json()} if spec else {}
    if path.suffix == ".parquet":
        _write_parquet(batches, path, metadata)
    elif path.suffix == ".csv":
        _write_csv(batches, path)
    else:
        _write_array_and_index(batches, ArrayFile(path, metadata), index_path(path))
    if spec and spec_path(path) in files_beside(path):
        spec_path(path).write_text(f"{spec.to_json()}\n")


class ArrayFile:
    """A float32 array in `.npy` or safetensors form that grows by rows. Neither library can append."""

    def __init__(self, path: Path, metadata: dict[str, str] | None = None) -> None:
        self.path, self.metadata = path, (metadata or {}) if path.suffix == ".safetensors" else {}
        self.shape: tuple[int, ...] = (0,)
        self.header_bytes = HEADER_BYTES * (
            1 + math.ceil(len(json.dumps(self.metadata)) / HEADER_BYTES) if self.metadata else 1
        )
        path.write_bytes(bytes(self.header_bytes))

    def append(self, rows: np.ndarray) -> None:
        self.shape = (self.shape[0] + len(rows), *rows.shape[1:])
        with self.path.open("ab") as file:
            file.write(rows.astype("<f4").tobytes())

    def finish(self) -> Path:
        if self.path.suffix == ".npy":
            start = np.lib.format.magic(1, 0) + struct.pack("<H", HEADER_BYTES - 10)
            text = repr({"descr": "<f4", "fortran_order": False, "shape": self.shape}).ljust(HEADER_BYTES - 11) + "\n"
        else:
            start, size = struct.pack("<Q", self.header_bytes - 8), self.path.stat().st_size - self.header_bytes
            tensor = {"dtype": "F32", "shape": self.shape, "data_offsets": [0, size]}
            text = json.dumps({"__metadata__": self.metadata, "embedding": tensor}).ljust(self.header_bytes - 8)
        with self.path.open("r+b") as file:
            file.write(start + text.encode())
        return self.path


def _write_array_and_index(batches: Iterable[tuple[Columns, np.ndarray]], array: ArrayFile, ids: Path) -> None:
    with ids.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        index = csv.writer(file)
        for columns, features in batches:
            if array.shape[0] == 0:
                index.writerow(columns)
            index.writerows(map(csv_cell, row) for row in zip(*columns.values(), strict=True))
            array.append(features)
    array.finish()


def _write_csv(batches: Iterable[tuple[Columns, np.ndarray]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        table = csv.writer(file)
        for number, (columns, features) in enumerate(batches):
            if number == 0:
                table.writerow([*columns, *(f"{CSV_PREFIX}{column}" for column in range(features.shape[1]))])
            rows = zip(features, *columns.values(), strict=True)
            table.writerows([*map(csv_cell, cells), *vector] for vector, *cells in rows)


def _write_parquet(batches: Iterable[tuple[Columns, np.ndarray]], path: Path, metadata: dict[str, str] | None) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def table(columns: Columns, features: np.ndarray) -> pa.Table:
        embedding = pa.array(features.ravel())
        for size in reversed(features.shape[1:]):
            embedding = pa.FixedSizeListArray.from_arrays(embedding, size)
        arrays = {
            name: pa.array(
                map(_valid, values), {int: pa.int64(), float: pa.float64()}.get(type(values[0]), pa.string())
            )
            for name, values in columns.items()
        }
        return pa.table({"id": arrays.pop("id"), "embedding": embedding, **arrays}, metadata=metadata)

    tables = (table(*batch) for batch in batches)
    waiting = [next(tables)]
    with pq.ParquetWriter(path, waiting[0].schema, use_dictionary=False) as writer:
        size = 0
        for each in tables:
            if size > ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(waiting))
                waiting, size = [], 0
            waiting.append(each)
            size += each.nbytes
        writer.write_table(pa.concat_tables(waiting))


def _valid(value: Any) -> Any:
    """Escape what is not valid UTF-8 in a string, as may occur in a file name."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
