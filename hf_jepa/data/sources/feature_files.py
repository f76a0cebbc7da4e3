"""Recognising the files that the commands write, which are not data even when they lie among it."""

import codecs
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from ...common.atomic import PARTIAL_PREFIX

INDEX_SUFFIX, SPEC_SUFFIX = ".ids.csv", ".spec.json"
COLUMNS = {"id", "embedding", "start", "end", "label", "split", "text"}

CSV_PREFIX = "embedding_"  # before the number of each column of features
ANSWER_HEADERS = (
    *(b"id,label,confidence", b"id,prediction", b"id,label,prediction,doubt"),
    *(b"id,score,is_anomaly", b"query,id,similarity", b"group,id,keep"),
)

FEATURE_FILES = "files that `embed` or another command wrote"


def feature_files(names: Collection[str], root: Path | None = None) -> set[str]:
    """The `names` that hold features, their ids, answers or an unfinished write. Tables are known only by a `root`."""
    indexes = {name for name in names if name.endswith((f".npy{INDEX_SUFFIX}", f".safetensors{INDEX_SUFFIX}"))}
    arrays = {index.removesuffix(INDEX_SUFFIX) for index in indexes}
    return indexes | {
        name
        for name in names
        if name in arrays
        or name.endswith((f".npy{SPEC_SUFFIX}", f".csv{SPEC_SUFFIX}"))
        or f"/{PARTIAL_PREFIX}" in f"/{name}"
        or (
            root
            and name.endswith((".parquet", ".csv"))
            and (holds_features(root / name) or _holds_answers(root / name))
        )
    }


def holds_features(path: Path) -> bool:
    if path.suffix != ".parquet":
        return (
            path.suffix == ".csv"
            and (header := _header(path)).startswith(b"id,")
            and f",{CSV_PREFIX}0".encode() in header
        )
    import pyarrow.parquet

    with suppress(OSError, ValueError):  # It is reported when it is read as data.
        return {"id", "embedding"} <= set(pyarrow.parquet.read_schema(path).names) <= COLUMNS
    return False


def _holds_answers(path: Path) -> bool:
    """A model's predictions must not be taken for the labels of the images that they lie among."""
    return path.name != "metadata.csv" and _header(path) in ANSWER_HEADERS


def _header(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.readline(256).removeprefix(codecs.BOM_UTF8).rstrip()
    return b""
