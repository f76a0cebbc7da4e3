"""The tables that lie among the files of a folder or an archive, and what they say about its samples."""

import os
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...common.errors import HoldsVideos, UsageError
from ..settings import OFF
from ..table import SEVERAL, TRAIN, Item, SampleTable
from .files import Listing, is_url
from .label_formats import why_no_classes
from .lists import LIST_SUFFIXES, ListRows, join, one_row_each, read_list, with_files, with_folder_classes
from .matching import FileIndex
from .source import (
    HELD_OUT,
    OUTSIDE_SPLITS,
    SPLIT_WORDS,
    MissingColumn,
    Parts,
    Source,
    divide_by_folders,
    splits_of_files,
)

METADATA_FILES = ("metadata.csv", "metadata.jsonl")
LABELLING_NAME = re.compile(r"(?i)label|annot|split|truth|metadata|caption|(?<![a-z])gt(?![a-z])")
SPLIT_HINTS = SPLIT_WORDS | dict.fromkeys(("solution", "submission"), "test")  # in a table's name
MAX_TABLES = 50  # besides metadata files
UNLISTED = "images that no list names"

Divided = list[tuple[np.ndarray, SampleTable]]  # the splits by folders, each with its row numbers


@dataclass(eq=False)
class FoundTable:
    name: str
    named_split: str | None
    rows: ListRows
    samples: list[int | None]  # the sample that each row is about

    def by_sample(self, values: list[str | None]) -> dict[int, str]:
        """The `values` of the rows by their samples. Those of several rows for one sample are joined."""
        found: dict[int, str] = {}
        for sample, value in zip(self.samples, values, strict=True):
            if sample is not None and value and value not in (known := found.setdefault(sample, value)).split(SEVERAL):
                found[sample] = known + SEVERAL + value
        return found

    @cached_property
    def labels(self) -> dict[int, str]:
        return self.by_sample(self.rows.table.all_labels())

    @property
    def splits(self) -> list[str | None]:
        """Each row's own split, or else the one that the table is named for."""
        return [self.named_split or split if split == TRAIN else split for split in self.rows.table.columns["split"]]


def _describes(table: FoundTable) -> bool:
    return table.rows.table.has("description") or table.rows.table.has("span")


def _without_samples_of(tables: list[FoundTable], divided: Divided) -> list[SampleTable]:
    listed = [sample for table in tables for sample in table.samples if sample is not None]
    return [part.take(np.flatnonzero(~np.isin(rows, listed))) for rows, part in divided]


def is_metadata(name: str) -> bool:
    return name.rpartition("/")[2].lower() in METADATA_FILES


class TablesAmongFiles:
    """The `samples` of a listing, and its `others`, which may be tables of them. `frames` gives each frame's sample."""

    def __init__(
        self, listing: Listing, samples: SampleTable, frames: dict[str, int], others: list[str], source: Source
    ) -> None:
        self.listing, self.samples, self.source, self.settings = listing, samples, source, source.settings
        self.frames = frames
        self.tables = [table for name, split in self._names(others).items() if (table := self._open(name, split))]

    def as_lists(self) -> dict[str, SampleTable] | None:
        """The rows of `train.csv` and its siblings, by their names. None if there are no such lists."""
        lists = [table for table in self.tables if table.named_split and "/" not in table.name]
        if self.listing.members is not None or not any(table.named_split == TRAIN for table in lists):
            return None
        if self._described and not any(table in lists for table in self._described):
            return None
        others, lack_labels = (
            [table for table in self.tables if table not in lists],
            not any(table.labels for table in lists),
        )
        self.source.notes += [
            f"The labels in {table.name} are not used, because the lists that are named for splits have their own."
            for table in others
            if table.labels and not lack_labels
        ]
        annotated = self._annotated(others, with_labels=lack_labels)
        rows = {}
        for table in lists:
            self.source.notes += table.rows.notes
            own = self._with_files(table)
            files = [
                item if sample is None else annotated.item(sample)
                for item, sample in zip(own.items(), table.samples, strict=True)
            ]
            own = own.with_columns(
                group=(group or file.group for group, file in zip(own.columns["group"], files, strict=True))
            )
            if lack_labels and annotated.labels:
                own = own.with_labels(file.label for file in files)
            else:
                own = with_folder_classes(table.rows, own, self.source)
            rows[table.name] = one_row_each(own, table.name, self.source)
        return rows

    def unlisted(self, tables: list[FoundTable], splits: set[str]) -> Parts:
        """The samples that `tables` do not name. Only those in a held-out folder that has no list are kept."""
        parts = Parts()
        for left in _without_samples_of(tables, divide_by_folders(self.samples)):
            if len(left) and left.columns["split"][0] in set(HELD_OUT) - splits:
                parts.append(left)
            else:
                self.source.skipped[UNLISTED] += len(left)
        return parts

    def as_described(self) -> Parts | None:
        """The rows of the tables that have captions or spans, of which a file may have several. None without any."""
        if not (tables := self._described):
            return None
        others = [table for table in self.tables if table not in tables]
        self.source.notes += [
            f"The captions or times in {table.name} are not used, because {tables[0].name} comes first."
            for table in others
            if _describes(table)
        ]
        divided = self._divided(others)
        files = {int(row): item for rows, part in divided for row, item in zip(rows, part.items(), strict=True)}
        items: list[Item] = []
        for table in tables:
            self._note_matches(table, "describes")
            rows = []
            for item, sample, split in zip(self._with_files(table).items(), table.samples, table.splits, strict=True):
                file = item if sample is None else files[sample]
                split = split if split != TRAIN or table.named_split else file.split
                rows.append(
                    item._replace(
                        id=file.id, label=item.label or file.label, group=item.group or file.group, split=split
                    )
                )
            items += one_row_each(SampleTable.of(rows), table.name, self.source).items()
        splits = dict.fromkeys(item.split for item in items)
        parts: Parts = [SampleTable.of(item for item in items if item.split == split) for split in splits]
        if self.settings.reads_captions:
            return parts + self.unlisted(tables, set(filter(None, splits)))
        # A video that has no span is still a sample, but its folder is no class among the spans' own.
        has_labels = any(table.rows.label_column for table in tables)
        return parts + [part.with_labels(()) if has_labels else part for part in _without_samples_of(tables, divided)]

    def as_files(self) -> Parts:
        """The samples, divided and labelled by their folders and tables. One that no table names is kept."""
        parts = Parts()
        for _, part in (divided := self._divided(self.tables)):
            if part.columns["split"][0] is None:
                self.source.skipped[OUTSIDE_SPLITS] += len(part)
            else:
                parts.append(part)
        if not any(len(part.class_names()) > 1 for _, part in divided):
            self._note_tables_outside()
        return self.source.note_unknown_splits(parts)

    def check_label_column(self) -> None:
        column = self.settings.named_label_column
        if column and len(self.samples) and not (self.samples.labels or any(table.labels for table in self.tables)):
            problem = f"data.label_column: {self.listing.root} has no table or sidecars with {column!r}."
            raise MissingColumn(" ".join([problem, *self.source.notes]), "label_column", has_columns=False)

    @cached_property
    def _described(self) -> list[FoundTable]:
        tables = list(filter(_describes, self.tables))
        if self.samples.has("description") or any(is_metadata(table.name) for table in tables):
            return [table for table in tables if is_metadata(table.name)]
        return tables

    def _annotated(self, tables: list[FoundTable], with_labels: bool = True) -> SampleTable:
        """The samples, with the labels, groups and splits that `tables` give them."""
        if not tables:
            return self.samples
        samples = self.samples
        groups, splits = samples.columns["group"].tolist(), samples.columns["split"].tolist()
        for table in tables:
            for sample, group, split in zip(
                table.samples, table.rows.table.columns["group"], table.splits, strict=True
            ):
                if sample is not None:
                    groups[sample] = group or groups[sample]
                    splits[sample] = split if split and split != TRAIN else splits[sample]
        chosen = self._labelling(tables) if with_labels else []
        if labels := {row: label for table in chosen for row, label in table.labels.items()}:
            samples = samples.with_labels(map(labels.get, range(len(samples))))
        return samples.with_columns(group=groups, split=splits)

    def _divided(self, tables: list[FoundTable]) -> Divided:
        """Divide those by their folders. Only the training samples among them can be moved by a table."""
        samples = self._annotated(tables)
        return [
            (
                rows,
                part.with_columns(split=samples.columns["split"][rows]) if part.columns["split"][0] == TRAIN else part,
            )
            for rows, part in divide_by_folders(samples)
        ]

    def _names(self, others: list[str]) -> dict[str, str | None]:
        """The files that may be tables of the samples, each with the split that it is named for."""
        lists = [name for name in others if name.lower().endswith(LIST_SUFFIXES)]
        lists = [
            name
            for name in lists
            if not name.lower().endswith(".json") or (self.settings.reads_captions and _sounds_like_labels(name))
        ]
        splits = splits_of_files([name for name in lists if "/" not in name])
        for name in lists:
            file = name.rpartition("/")[2]
            is_plain = re.fullmatch(r"(captions_)?[a-zA-Z]+\d*\.\w+", file)
            splits.setdefault(name, splits_of_files([file])[file] if is_plain else None)
        # Deeper down, most text files are notes.
        tables = [
            name
            for name in lists
            if splits[name] or "/" not in name or not name.lower().endswith(".txt") or _sounds_like_labels(name)
        ]
        if len(optional := [name for name in tables if not is_metadata(name)]) > MAX_TABLES:
            self.source.notes.append(
                f"{len(optional):,} tables such as {optional[0]} are too many to search for labels."
            )
            tables = [name for name in tables if is_metadata(name) or ("/" not in name and splits[name])]
        return {name: splits[name] for name in tables if len(self.samples)}

    def _open(self, name: str, named_split: str | None) -> FoundTable | None:
        """Read a table and join it to the samples. One that cannot be used is noted, unless it is plainly meant."""
        try:
            return self._joined(name, named_split, self._read(name, named_split, self.source))
        except UsageError as error:
            is_meant = is_metadata(name) and not self.settings.ignores_labels
            is_meant |= self.settings.reads_captions and Path(name).stem.lower() == "captions"
            if named_split and "/" not in name and self.listing.members is None:  # unless the folders give the splits
                is_meant |= self._has_training_list and len(divide_by_folders(self.samples)) == 1
            if is_meant or isinstance(error, HoldsVideos):
                raise
            if named_split or _sounds_like_labels(name) or not name.lower().endswith(".txt"):
                self.source.notes.append(f"{name} is not used. {error}")
            return None

    def _read(self, name: str, named_split: str | None, source: Source) -> ListRows:
        is_meant = bool(named_split) or _sounds_like_labels(name)
        try:
            return read_list(
                self.listing.root / name, self.listing.read(name), source, lambda: self._index[0].names, is_meant
            )
        except MissingColumn as error:
            # A list that only says which samples are held out need not have the columns that the settings name.
            if not named_split or (named_split == TRAIN and error.has_columns) or error.setting in ("", "image_column"):
                raise
            without = {error.setting: OFF if error.setting == "label_column" else None}
            return self._read(name, named_split, replace(source, settings=source.settings.model_copy(update=without)))

    @property
    def _has_training_list(self) -> bool:
        lists = [name for name in self.listing.names if "/" not in name and name.lower().endswith(LIST_SUFFIXES[:-1])]
        return TRAIN in splits_of_files(lists).values()

    def _joined(self, name: str, named_split: str | None, rows: ListRows) -> FoundTable:
        table, root, folder = rows.table, self.listing.root, name[: name.rfind("/") + 1]
        if self.settings.root and self.listing.members is None:
            paths, folder = (str(file) for file in table.files()), ""
            table = table.with_columns(id=(path if is_url(path) else os.path.relpath(path, root) for path in paths))
        index, sample_of = self._index
        found = FoundTable(name, named_split, rows, [])
        hints = found.splits
        if not named_split and (
            mentioned := next(filter(None, map(SPLIT_HINTS.get, re.findall("[a-z]+", name.lower()))), None)
        ):
            hints = [mentioned if split == TRAIN else split for split in hints]
        files = join(table.with_columns(split=hints), index, root / name, folder)
        found.samples = [None if file is None else sample_of[file] for file in files]
        cells, labels = table.columns["id"], rows.table.all_labels()
        is_elsewhere = (
            named_split and self._has_training_list and (is_url(cells[0]) or Path(str(table.files()[0])).exists())
        )
        if files.count(None) == len(files) and not is_elsewhere:
            raise UsageError(
                f"{root / name} names none of the {self.settings.noun}: it has {cells[0]!r}, and they have names like "
                f"{index.names[0]!r}. Correct its paths, or move it away to go on without it."
            )
        if found.labels and len(set(labels)) == len(labels) < len(self.samples) and all(map(str.isdecimal, cells)):
            raise UsageError(f"{root / name} seems to number the classes, and not to label the files.")
        return found

    @cached_property
    def _index(self) -> tuple[FileIndex, list[int]]:
        """The names that a table may use, and each one's sample. A folder of frames may be listed frame by frame."""
        rows = {name: row for row, name in enumerate(self.samples.columns["id"])} | self.frames
        return FileIndex(list(rows)), list(rows.values())

    def _with_files(self, table: FoundTable) -> SampleTable:
        """The table's own rows, with the files and any masks of their samples."""
        fetchers, masks = (
            [None if sample is None else self.samples.columns[name][sample] for sample in table.samples]
            for name in ("fetch", "mask")
        )
        rows = with_files(table.rows.table, fetchers)
        return rows if rows.has("mask") else rows.with_columns(mask=masks)

    def _labelling(self, candidates: list[FoundTable]) -> list[FoundTable]:
        """Choose the tables whose labels are used: metadata files, or else any others if the folders are no classes."""
        notes, settings, by_folder = self.source.notes, self.settings, divide_by_folders(self.samples)
        for table in candidates:
            self.source.skipped[f"rows of {table.name} that match no file"] += table.samples.count(None)
        tables = [table for table in candidates if table.labels and self._holds_labels(table)]
        has_classes = len(set().union(*(part.class_names() for _, part in by_folder))) > 1
        for table in candidates:
            if not has_classes or table.named_split or _sounds_like_labels(table.name):
                notes += table.rows.notes
        if chosen := [table for table in tables if is_metadata(table.name)]:
            reason = f"{chosen[0].name} comes first"
        elif has_classes and not settings.named_label_column:
            reason = "the folders or sidecars are the classes. To use the table, pass --data.label_column {column}"
        else:
            # A form for predictions gives every sample the same label.
            varied = [table for table in tables if len(set(table.labels.values())) > 1]
            chosen, reason = varied or (tables if settings.named_label_column else []), "they are all the same"
            labels: dict[int, str] = {}
            if any(labels.setdefault(row, label) != label for table in chosen for row, label in table.labels.items()):
                chosen, reason = [], "another table gives others. Name the right one metadata.csv"
        given = {
            row: label
            for rows, part in by_folder
            if tables
            for row, label in zip(rows.tolist(), part.all_labels(), strict=True)
        }
        for table in tables:
            if table in chosen:
                self._note_matches(table, "labels")
            elif any(given.get(row) != label for row, label in table.labels.items()):
                why = reason.replace("{column}", str(table.rows.label_column))
                notes.append(f"The labels in {table.name} are not used, because {why}.")
        return chosen

    def _holds_labels(self, table: FoundTable) -> bool:
        """A table that was merely found, such as one of sizes or boxes, labels nothing unless it has classes."""
        is_meant = is_metadata(table.name) or self.settings.named_label_column or "label" in table.name.lower()
        if is_meant or not self.settings.has_classes:
            return True
        if problem := why_no_classes(Counter(table.labels.values()), table.name):
            advice = f"To use them, pass --data.label_column {table.rows.label_column}."
            self.source.notes.append(f"The labels in {table.name} are not used. {problem}. {advice}")
        return not problem

    def _note_matches(self, table: FoundTable, verb: str) -> None:
        count = len(table.labels if verb == "labels" else set(table.samples) - {None})
        self.source.notes.append(f"{table.name} {verb} {count:,} of the {len(self.samples):,} {self.settings.noun}.")

    def _note_tables_outside(self) -> None:
        """Point out each table of labels that lies next to the folder, unless the settings name other data too."""
        folder, settings = self.listing.root, self.settings
        if settings.eval or len(settings.train) > 1 or settings.ignores_labels or not folder.is_dir():
            return
        self.source.notes += [
            f"{table} is not used, because it lies outside {folder}. Give it as the data, or to a run as --data.eval."
            for table in sorted(folder.absolute().parent.glob("*.[ct]sv"))
            if _sounds_like_labels(table.name) and (settings.reads_captions or "caption" not in table.name.lower())
        ]


def _sounds_like_labels(name: str) -> bool:
    return LABELLING_NAME.search(name.rpartition("/")[2]) is not None
