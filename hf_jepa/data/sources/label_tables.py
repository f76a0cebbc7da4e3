"""Labels and splits from the tables that lie among the images of a folder or an archive."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...common.errors import UsageError
from ..classes import class_names, why_no_classes
from ..image_set import SEVERAL, ImageSet, Joined, Labels, Subset
from ..settings import DataSettings
from .columns import NoColumns
from .frame_folders import GatheredVideos
from .lists import LIST_SUFFIXES, ListedFiles, read_list
from .matching import FileIndex
from .sidecars import beside_samples, unread_annotations
from .source import Source, Split
from .splits import HELD_OUT, NOT_IMAGES, TRAIN, divide_by_column, divide_by_folders, splits_of_files, unknown_splits

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
LABELLING_NAME = re.compile(r"(?i)label|annot|split|truth|metadata|(?<![a-z])gt(?![a-z])")
MAX_TABLES = 50  # besides metadata files


@dataclass
class _Table:
    """What a table says about the samples that it names, each by the sample's row."""

    name: str
    labels: dict[int, str] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)
    splits: dict[int, str] = field(default_factory=dict)
    label_column: str | None = None
    notes: list[str] = field(default_factory=list)


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_FILES


class LabelledFiles:
    """The samples of a folder or an archive, and the other files there, which may label and split them.

    `root` is the folder or archive, and `read` returns one of the `others`. A sample that no table names is kept.
    """

    def __init__(
        self, root: Path, samples: ImageSet, others: Sequence[str], read: Callable[[str], bytes], settings: DataSettings
    ) -> None:
        self.root, self.samples, self.others, self.read, self.settings = root, samples, others, read, settings
        self.names = [str(samples.id(row)) for row in range(len(samples))]
        self.skipped = Counter[str]()
        self.notes: list[str] = []

    def source(self, public_name: str, known_splits: dict[int, str] | None = None) -> Source:
        """Divide the samples by their folders and tables. The source's notes name what is not used.

        `known_splits` are those that some samples' own sidecars give, by row.
        """
        by_folder = divide_by_folders(self.samples, self.names, self.skipped)
        sidecars = beside_samples(self.names, [name for name in self.others if not is_metadata(name)])
        named = self._table_names([name for name in self.others if name not in sidecars])
        tables = [table for name, split in named.items() if (table := self._open(name, split))]
        self.skipped[NOT_IMAGES] += len(self.others) - len(tables)

        if labelling := self._labelling(tables, by_folder):
            labels = {row: label for table in labelling for row, label in table.labels.items()}
            self.samples.labels = Labels.from_values(map(labels.get, range(len(self.names))))
            by_folder = divide_by_folders(self.samples, self.names, Counter())
        if groups := {row: group for table in tables for row, group in table.groups.items()}:
            self.samples.groups = Labels.from_values(map(groups.get, range(len(self.names))))
            by_folder = divide_by_folders(self.samples, self.names, Counter())
        if self.names and self.settings.named_label_column and not self.samples.labels:
            problem = f"data.label_column: {self.root} has no table or sidecars with {self.settings.label_column!r}."
            raise NoColumns(" ".join([problem, *self.notes]), "label_column")

        listed = {row: split for table in tables for row, split in table.splits.items()}
        splits = self._moved(by_folder, (known_splits or {}) | listed)
        if not any(isinstance(split, ImageSet) and len(class_names(split)) > 1 for split in splits.values()):
            self.notes += _tables_next_to(self.root, self.settings)
        self.notes += unknown_splits(splits) + unread_annotations(self.others, sidecars)
        return Source(splits, public_name, skipped=self.skipped, notes=self.notes)

    def _table_names(self, others: list[str]) -> dict[str, str | None]:
        """The files that may be tables of the samples, each with the split that it is named for."""
        lists = [name for name in others if name.lower().endswith(LIST_SUFFIXES)]
        splits = splits_of_files([name for name in lists if "/" not in name])
        for name in lists:
            file = name.rpartition("/")[2]
            splits.setdefault(name, splits_of_files([file])[file] if re.fullmatch(r"[a-zA-Z]+\d*\.\w+", file) else None)
        # Deeper down, most text files are notes.
        tables = [
            name
            for name in lists
            if splits[name] or "/" not in name or not name.lower().endswith(".txt") or _sounds_like_labels(name)
        ]
        if len(optional := [name for name in tables if not is_metadata(name)]) > MAX_TABLES:
            self.notes.append(f"{len(optional):,} tables such as {optional[0]} are too many to search for labels.")
            tables = [name for name in tables if is_metadata(name) or ("/" not in name and splits[name])]
        return {name: splits[name] for name in tables if self.names}

    def _open(self, name: str, named_split: str | None) -> _Table | None:
        """Read a table. One that cannot be used is noted, or refused if it is a metadata file."""
        try:
            rows = read_list(self.root / name, self.settings, self.read(name))
            return self._with_classes_only(self._matched(name, rows, named_split))
        except (UsageError, OSError) as error:
            if is_metadata(name) and not self.settings.ignores_labels:
                raise error if isinstance(error, UsageError) else UsageError(f"Cannot read {name}: {error}") from None
            if named_split or _sounds_like_labels(name) or not name.lower().endswith(".txt"):
                self.notes.append(f"{name} is not used. {error}")
            return None

    def _with_classes_only(self, table: _Table) -> _Table:
        """Drop the labels of a table that was merely found, such as one of sizes or boxes, if they are no classes."""
        is_meant = is_metadata(table.name) or self.settings.named_label_column or "label" in table.name.lower()
        is_meant = is_meant or not self.settings.has_classes
        if not is_meant and (problem := why_no_classes(Counter(table.labels.values()), table.name)):
            advice = f"To use them, pass --data.label_column {table.label_column}." * (table.label_column != "2")
            self.notes.append(f"The labels in {table.name} are not used. {problem}. {advice}".strip())
            table.labels = {}
        return table

    def _matched(self, name: str, rows: ListedFiles, named_split: str | None) -> _Table:
        cells, unmatched = rows.images.files, []
        table = _Table(name, label_column=rows.label_column, notes=rows.notes)
        labels = [rows.images.label(index) for index in range(len(cells))]
        splits = [named_split if split == TRAIN and named_split in HELD_OUT else split for split in rows.splits]
        file_index, sample_of = self._index
        matches = file_index.match(cells, list(zip(labels, splits, strict=True)), name[: name.rfind("/") + 1])
        for index, (cell, label, split, files) in enumerate(zip(cells, labels, splits, matches, strict=True)):
            found = sorted({sample_of[file] for file in files})
            if len(found) > 1:
                raise UsageError(
                    f"{self.root / name}: {cell} could be {self.names[found[0]]} or {self.names[found[1]]}. "
                    "Write each file's path from the table's folder, or move the table away to go on without it."
                )
            if not found:
                unmatched.append(cell)
                continue
            [row] = found
            if label and label not in (known := table.labels.setdefault(row, label)).split(SEVERAL):
                table.labels[row] = known + SEVERAL + label
            if group := rows.images.groups and rows.images.groups.name(index):
                table.groups[row] = group
            if split and split != TRAIN:
                table.splits[row] = split
        if len(unmatched) == len(cells):
            raise UsageError(
                f"{self.root / name} names none of the {self.settings.noun}: it has {unmatched[0]!r}, and they have "
                f"names like {self.names[0]!r}. Correct its paths, or move it away to go on without it."
            )
        if table.labels and len(set(labels)) == len(labels) < len(self.names) and all(map(str.isdecimal, cells)):
            raise UsageError(f"{self.root / name} seems to number the classes, and not to label the files.")
        self.skipped[f"rows of {name} that match no file"] += len(unmatched)
        return table

    @cached_property
    def _index(self) -> tuple[FileIndex, list[int]]:
        """The names that a table may use, and each one's sample. A folder of frames may be listed frame by frame."""
        rows = {name: row for row, name in enumerate(self.names)}
        if isinstance(self.samples, GatheredVideos):
            rows |= self.samples.rows_by_file()
        return FileIndex(list(rows)), list(rows.values())

    def _labelling(self, tables: list[_Table], by_folder: dict[str, Split]) -> list[_Table]:
        """Choose the tables whose labels are used: metadata files, or else any others if the folders are no classes."""
        given = {
            int(row): split.label(index)
            for split in by_folder.values()
            if isinstance(split, Subset) and any(table.labels for table in tables)
            for index, row in enumerate(split.rows)
        }
        has_classes = len(set(given.values()) - {None}) > 1
        self.notes += [note for table in tables if not has_classes for note in table.notes]
        tables = [table for table in tables if table.labels]
        chosen = [table for table in tables if is_metadata(table.name)]
        if chosen:
            reason = f"{chosen[0].name} comes first"
        elif has_classes and not self.settings.named_label_column:
            reason = "the folders or sidecars are the classes. To use the table, pass --data.label_column {column}"
        else:
            # A form for predictions gives every sample the same label.
            varied = [table for table in tables if len(set(table.labels.values())) > 1]
            chosen = varied or (tables if self.settings.named_label_column else [])
            reason = "they are all the same"
            if not _agree(chosen):
                chosen, reason = [], "another table gives others. Name the right one metadata.csv"
        for table in tables:
            if table in chosen and not is_metadata(table.name):
                self.notes.append(f"{table.name} labels {len(table.labels):,} of the {self.settings.noun}.")
            elif table not in chosen and any(given.get(row) != label for row, label in table.labels.items()):
                why = reason.replace("{column}", str(table.label_column))
                self.notes.append(f"The labels in {table.name} are not used, because {why}.")
        return chosen

    def _moved(self, splits: dict[str, Split], split_of: dict[int, str]) -> dict[str, Split]:
        """Return `splits` with each training sample in `split_of` moved to the split that it gives."""
        train = splits.get(TRAIN)
        if not split_of or not isinstance(train, Subset):
            return splits
        moved = divide_by_column(train, [split_of.get(int(row), TRAIN) for row in train.rows], Counter())
        others = {name: split for name, split in splits.items() if name != TRAIN}
        return others | {
            name: Joined([("listed", split), (name, other)])
            if isinstance(other := others.get(name), ImageSet) and isinstance(split, ImageSet)
            else split
            for name, split in moved.items()
        }


def _tables_next_to(folder: Path, settings: DataSettings) -> list[str]:
    """A note on each table of labels that lies next to `folder`, unless the settings name other data too."""
    is_only_data = not settings.eval and len(settings.train) == 1 and not settings.ignores_labels
    tables = sorted(folder.absolute().parent.glob("*.[ct]sv")) if is_only_data and folder.is_dir() else []
    return [
        f"{table} is not used, because it lies outside {folder}. Give it as the data, or to a run as --data.eval."
        for table in tables
        if _sounds_like_labels(table.name)
    ]


def _sounds_like_labels(name: str) -> bool:
    return LABELLING_NAME.search(name.rpartition("/")[2]) is not None


def _agree(tables: list[_Table]) -> bool:
    labels: dict[int, str] = {}
    return all(labels.setdefault(row, label) == label for table in tables for row, label in table.labels.items())
