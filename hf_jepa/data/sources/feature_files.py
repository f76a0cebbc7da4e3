"""Recognising the files that `hf-jepa embed` writes, which are not data even when they lie among it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ...common.atomic import PARTIAL_SUFFIX

INDEX_SUFFIX = ".ids.csv"
COLUMNS = {"id", "embedding", "start", "end", "label", "split", "text"}

FEATURE_FILES = "files that `embed` wrote"


def feature_files(names: Collection[str], root: Path | None = None) -> set[str]:
    """The `names` that hold features, their ids, or an unfinished write. Parquet is only known below a `root`."""
    indexes = {name for name in names if name.endswith((f".npy{INDEX_SUFFIX}", f".safetensors{INDEX_SUFFIX}"))}
    arrays = {index.removesuffix(INDEX_SUFFIX) for index in indexes}
    return indexes | {
        name
        for name in names
        if name in arrays
        or f"/{PARTIAL_SUFFIX}-" in f"/{name}"
        or (root and name.endswith(".parquet") and _holds_features(root / name))
    }


def _holds_features(path: Path) -> bool:
    import pyarrow.parquet

    with suppress(OSError, ValueError):  # It is reported when it is read as data.
        return {"id", "embedding"} <= set(pyarrow.parquet.read_schema(path).names) <= COLUMNS
    return False
