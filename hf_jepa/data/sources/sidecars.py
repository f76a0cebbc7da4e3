"""Naming the files of annotations that are not read, so that no one takes them to be in use."""

from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from .matching import folded

SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
ANNOTATION_SUFFIXES = (".json", ".geojson", ".xml", ".mat", ".parquet", *SPREADSHEET_SUFFIXES)
SIDECAR_SUFFIXES = (*ANNOTATION_SUFFIXES, ".txt", ".csv", ".cls")
NAMED_FILES = 3


def beside_samples(samples: Sequence[str], others: Sequence[str]) -> set[str]:
    """The `others` that each annotate one sample and share its name, as `labels/a.txt` does with `images/a.jpg`."""
    candidates = [name for name in others if name.lower().endswith(SIDECAR_SUFFIXES)]
    stems = set(map(_first_word, samples)) if candidates else set()
    sidecars = {name for name in candidates if _first_word(name) in stems}
    return sidecars if len(sidecars) > 1 or len(samples) == 1 else set()  # `test.csv` may lie beside a `test.png`.


def unread_annotations(others: Sequence[str], sidecars: Collection[str] = ()) -> list[str]:
    """A note for each kind of file among `others` that may hold labels, in a format that is not read."""
    by_suffix: dict[str, list[str]] = {}
    for name in others:
        if name in sidecars or name.lower().endswith(ANNOTATION_SUFFIXES):
            by_suffix.setdefault(PurePosixPath(name).suffix.lower(), []).append(name)
    return [f"Not used: {_some(names)}. {_reason(suffix)}" for suffix, names in by_suffix.items()]


def _reason(suffix: str) -> str:
    if suffix in SPREADSHEET_SUFFIXES:
        return "Spreadsheets are not read. If there are labels in it, save it as CSV."
    in_shards = " In a WebDataset shard, --data.label_column can name a key." * (suffix == ".json")
    return f"Annotations in {suffix} files are not read, but a metadata.csv can give each sample a class.{in_shards}"


def _some(names: list[str]) -> str:
    more = len(names) - NAMED_FILES
    return ", ".join(names[:NAMED_FILES]) + f" and {more:,} more" * (more > 0)


def _first_word(name: str) -> str:
    """A file's name without any suffix, as `a.jpg.json` has two."""
    return folded(name.rpartition("/")[2].partition(".")[0])
