"""Where tables share files: counting each once, keeping held-out ones out of training, and passing labels on."""

import os
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cache

from ..table import SampleTable
from .matching import FileIndex
from .source import folder_classes


def shared_rows(table: SampleTable, others: SampleTable) -> dict[int, int]:
    """Map each row of `table` whose file and span are also in `others` to its row there."""
    other_files = others.files()
    files = table.files() if any(other_files) else [None] * len(table)
    # Following links is slow, so only files of the same name are compared.
    names = {_name(file) for file in files if file} & {_name(file) for file in other_files if file}
    real_folder = cache(os.path.realpath)

    def identity(file: str) -> str:
        if "://" in file:
            return file
        folder, name = os.path.split(file)
        return os.path.realpath(file) if os.path.islink(file) else f"{real_folder(folder)}/{name}"  # noqa: PTH114

    def identities(owner: SampleTable, own_files: Sequence[str | None]) -> dict[int, Hashable]:
        spans = owner.columns["span"]
        return {
            row: (identity(file), spans[row]) for row, file in enumerate(own_files) if file and _name(file) in names
        }

    row_in_others = {key: row for row, key in identities(others, other_files).items()}
    return {row: row_in_others[key] for row, key in identities(table, files).items() if key in row_in_others}


def overlapping_rows(table: SampleTable, others: SampleTable) -> list[int]:
    """The `shared_rows`, and those whose video one of the tables has whole."""
    rows = set(shared_rows(table, others))
    if table.has("span") or others.has("span"):
        whole, others_whole = (each.with_columns(span=[None] * len(each)) for each in (table, others))
        rows |= {*shared_rows(whole, others), *shared_rows(table, others_whole)}
    return sorted(rows)


def relabelled(table: SampleTable, labels: dict[int, str]) -> SampleTable:
    """Give `labels` to those rows of `table`. Folder names that are none of these classes are dropped."""
    own = table.labels
    if own and own.are_declared and set(own.names).isdisjoint(labels.values()):
        return table.with_labels(map(labels.get, range(len(table))))
    return table.with_labels(labels.get(row, label) for row, label in enumerate(table.all_labels()))


def without_repeats(tables: Sequence[SampleTable]) -> list[SampleTable]:
    """Keep a file that is in several `tables` only in the smallest, which may have been picked out to weigh more.

    Its label is that of a list rather than a folder, and any label rather than none.
    """
    kept = list(tables)
    with_files = [number for number, table in enumerate(tables) if len(table) and table.take([0]).files()[0]]
    by_size = sorted(with_files, key=lambda number: len(tables[number]))
    for place, large in enumerate(by_size):
        for small in by_size[:place]:
            if shared := shared_rows(kept[large], kept[small]):
                kept[small] = _with_labels_of(kept[small], kept[large], {row: own for own, row in shared.items()})
                kept[large] = _with_labels_of(kept[large], kept[small], shared).without(list(shared))
    return kept


def rows_in_list(train: SampleTable, listed: SampleTable) -> tuple[dict[int, int], bool]:
    """The row in `listed` of each row of `train` that has one, and whether all its files that exist are in `train`.

    A row that names no file on disk is looked up among the training images, which may be in an archive.
    """
    rows, files = shared_rows(listed, train), listed.files()
    elsewhere = [row for row in listed.labelled_rows().tolist() if row not in rows]
    missing = [row for row in elsewhere if (file := files[row]) and "://" not in file and not os.path.lexists(file)]
    if missing:
        found = FileIndex([str(id) for id in train.columns["id"]]).match(listed.take(missing))
        rows = {row: own[0] for row, own in zip(missing, found, strict=True) if len(own) == 1} | rows
    return {own: row for row, own in rows.items() if listed.label(row)}, len(missing) == len(elsewhere)


def named_like(table: SampleTable, train: SampleTable) -> SampleTable:
    """If the classes of `table` are folders, which the list `train` calls otherwise, use that list's names."""
    if not (table.labels and table.labels.are_declared and train.labels) or table.class_names() & train.class_names():
        return table
    pairs = set(zip(folder_classes([str(id) for id in train.columns["id"]]), train.all_labels(), strict=True))
    meanings = Counter(folder for folder, _ in pairs)
    label_of = {folder: label for folder, label in pairs if meanings[folder] == 1}
    return table.with_labels((label_of.get(label or "", label) for label in table.all_labels()), are_declared=True)


def _with_labels_of(table: SampleTable, others: SampleTable, shared: dict[int, int]) -> SampleTable:
    if not others.labels or (table.labels and (others.labels.are_declared or not table.labels.are_declared)):
        return table
    labels = {row: label for row, other in shared.items() if (label := others.label(other))}
    return relabelled(table, labels) if labels else table


def _name(file: str) -> str:
    return file.rpartition("/")[2]
