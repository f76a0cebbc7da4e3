"""Reading the features that `embed` wrote, a part at a time, so that memory does not grow with their number."""

import csv
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from ...common.errors import UsageError, first_line
from ...data.sources.feature_files import CSV_PREFIX, holds_features
from ...pretrained.feature_spec import FeatureSpec
from .feature_files import ARRAY_SUFFIXES, SPEC_KEY, index_path, spec_path

VALUES_AT_ONCE = 2**21

Row = dict[str, Any]  # an id, and any split, start and end


class FeatureFile(ABC):
    count: int
    width: int

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec = FeatureSpec.from_json(spec_path(path).read_bytes()) if spec_path(path).exists() else None

    def _take_spec(self, text: str | bytes | None) -> None:
        self.spec = FeatureSpec.from_json(text) if text else None

    @staticmethod
    def find(data: Any) -> "FeatureFile | None":
        """Open `data` if it is a file of features, and not of images."""
        if not isinstance(data, str | Path) or not (path := Path(data).expanduser()).is_file():
            return None
        kinds: dict[str, type[FeatureFile]] = {".npy": _Array, ".safetensors": _Array}
        if holds_features(path):
            kinds |= {".parquet": _Parquet, ".csv": _Csv}
        try:
            return kinds[path.suffix](path) if path.suffix in kinds else None
        except UsageError:
            raise
        except Exception as error:  # Each library has its own errors for a damaged file.
            raise UsageError(f"Cannot read {path} as features: {first_line(error)}") from error

    @staticmethod
    def written_by_embed(data: Any) -> "FeatureFile | None":
        """Like `find`, but an array needs its ids beside it. Without them it may be an image."""
        is_array = isinstance(data, str | Path) and Path(data).suffix in ARRAY_SUFFIXES
        return None if is_array and not index_path(Path(data).expanduser()).exists() else FeatureFile.find(data)

    @cached_property
    def vectors(self) -> np.ndarray:
        """All of them, in memory."""
        vectors, start = np.empty((self.count, self.width), np.float32), 0
        for chunk in self.chunks(torch.device("cpu")):
            vectors[start : start + len(chunk)] = chunk.numpy()
            start += len(chunk)
        return vectors

    def chunks(self, device: torch.device) -> Iterator[Tensor]:
        for array in self._arrays(max(1, VALUES_AT_ONCE // self.width)):
            chunk = torch.from_numpy(np.require(array, np.float32, "W")).to(device)
            if not chunk.sum().isfinite():
                raise UsageError(f"{self.path} holds values that are not finite. Embed the images again.")
            yield chunk

    @abstractmethod
    def _arrays(self, rows: int) -> Iterator[np.ndarray]: ...

    @abstractmethod
    def rows(self, numbers: Iterable[int]) -> dict[int, Row]:
        """What the file says of the samples at these row numbers."""

    def _set_shape(self, shape: Iterable[int]) -> None:
        self.count, *rest = shape
        if len(rest) != 1 or not self.count * rest[0]:
            raise UsageError(f"{self.path} must hold one vector for each sample, as `embed` writes unless it is dense.")
        [self.width] = rest


class _Array(FeatureFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        array = self._mapped()
        self._set_shape(array.shape if isinstance(array, np.ndarray) else array.get_shape())
        if path.suffix == ".safetensors":
            self._take_spec((safe_open(path, "np").metadata() or {}).get(SPEC_KEY))

    def _mapped(self) -> Any:
        if self.path.suffix == ".npy":
            return np.load(self.path, mmap_mode="r")
        return safe_open(self.path, "np").get_slice("embedding")

    def _arrays(self, rows: int) -> Iterator[np.ndarray]:
        # Mapped anew each time, or all that has been read would stay in this process's memory.
        return (self._mapped()[start : min(start + rows, self.count)] for start in range(0, self.count, rows))

    def rows(self, numbers: Iterable[int]) -> dict[int, Row]:
        if not index_path(self.path).exists():
            return {number: {"id": number} for number in numbers}
        return _csv_rows(index_path(self.path), set(numbers), self.count)


class _Parquet(FeatureFile):
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        super().__init__(path)
        self.file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        first = next(self.file.iter_batches(1, columns=["embedding"]))[0][0].as_py()
        self._set_shape((self.file.metadata.num_rows, *np.shape(first)))
        self._take_spec((self.file.schema_arrow.metadata or {}).get(SPEC_KEY.encode()))

    def _arrays(self, rows: int) -> Iterator[np.ndarray]:
        for batch in self.file.iter_batches(rows, columns=["embedding"]):
            yield batch[0].flatten().to_numpy(zero_copy_only=False).reshape(len(batch), self.width)

    def rows(self, numbers: Iterable[int]) -> dict[int, Row]:
        wanted, columns = sorted(set(numbers)), [name for name in self.file.schema_arrow.names if name != "embedding"]
        return dict(zip(wanted, self.file.read(columns).take(np.array(wanted, dtype=int)).to_pylist(), strict=True))


class _Csv(FeatureFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns = [name for name in next(_csv_lines(path)) if name.startswith(CSV_PREFIX)]
        self._set_shape((sum(1 for _ in _csv_lines(path)) - 1, len(self.columns)))

    def _arrays(self, rows: int) -> Iterator[np.ndarray]:
        lines = itertools.islice(_csv_lines(self.path), 1, None)
        while part := [line[-self.width :] for line in itertools.islice(lines, rows)]:
            try:
                yield np.array(part, dtype=np.float32)
            except ValueError as error:
                raise UsageError(f"Cannot read {self.path} as features: {first_line(error)}") from error

    def rows(self, numbers: Iterable[int]) -> dict[int, Row]:
        return _csv_rows(self.path, set(numbers), self.count)


def _csv_lines(path: Path) -> Iterator[list[str]]:
    with path.open(newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        yield from filter(None, csv.reader(file))


def _csv_rows(path: Path, wanted: set[int], count: int) -> dict[int, Row]:
    lines, rows, number = _csv_lines(path), {}, -1
    header = [name for name in next(lines, []) if not name.startswith(CSV_PREFIX)]
    for number, line in enumerate(lines):
        if number in wanted:
            rows[number] = {name: cell.removeprefix("'") for name, cell in zip(header, line, strict=False)}
    if number + 1 != count or "id" not in header:
        raise UsageError(f"{path} does not have an id for each of the {count:,} vectors. Embed the images again.")
    return rows
