"""Writing features to disk batch by batch, so that memory does not grow with their number."""

import csv
import json
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...common.outputs import csv_cell
from ...data.sources.feature_files import CSV_PREFIX

ARRAY_SUFFIXES = (".npy", ".safetensors")
SUFFIXES = (".parquet", *ARRAY_SUFFIXES, ".csv")
ORIGIN_KEY = "hf_jepa"  # in a Parquet file's metadata
HEADER_BYTES = 256  # left free, and filled in when the number of rows is known
ROW_GROUP_BYTES = 32 * 2**20

Columns = dict[str, list[Any]]


def index_path(path: Path) -> Path:
    """Return the path of the CSV file with the ids and labels, for output formats that hold only numbers."""
    return path.with_name(f"{path.name}.ids.csv")


def write_features(
    batches: Iterable[tuple[Columns, np.ndarray]], path: Path, origin: dict[str, Any] | None = None
) -> None:
    """Write batches of features to `path`, and for an array also to its `index_path`. Parquet keeps their `origin`."""
    if path.suffix == ".parquet":
        _write_parquet(batches, path, {ORIGIN_KEY: json.dumps(origin)} if origin else None)
    elif path.suffix == ".csv":
        _write_csv(batches, path)
    else:
        _write_array_and_index(batches, path, index_path(path))


class ArrayFile:
    """A float32 array in `.npy` or safetensors form that grows by rows. Neither library can append."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shape: tuple[int, ...] = (0,)
        path.write_bytes(bytes(HEADER_BYTES))

    def append(self, rows: np.ndarray) -> None:
        self.shape = (self.shape[0] + len(rows), *rows.shape[1:])
        with self.path.open("ab") as file:
            file.write(rows.astype("<f4").tobytes())

    def finish(self) -> Path:
        if self.path.suffix == ".npy":
            start = np.lib.format.magic(1, 0) + struct.pack("<H", HEADER_BYTES - 10)
            text = repr({"descr": "<f4", "fortran_order": False, "shape": self.shape}).ljust(HEADER_BYTES - 11) + "\n"
        else:
            start = struct.pack("<Q", HEADER_BYTES - 8)
            tensor = {"dtype": "F32", "shape": self.shape, "data_offsets": [0, self.path.stat().st_size - HEADER_BYTES]}
            text = json.dumps({"embedding": tensor}).ljust(HEADER_BYTES - 8)
        with self.path.open("r+b") as file:
            file.write(start + text.encode())
        return self.path


def _write_array_and_index(batches: Iterable[tuple[Columns, np.ndarray]], path: Path, ids: Path) -> None:
    array = ArrayFile(path)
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
