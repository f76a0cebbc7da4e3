"""Which samples belong together, and splits that keep them so. A score means little on a sample's own copy."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..common.errors import UsageError
from .copies import find_copies, thumbnail
from .formats import UnreadableImage
from .reading import ImageReader, as_unreadable
from .rng import Purpose, generator
from .settings import OFF, DataSettings
from .table import UNLABELLED, Labels, SampleTable
from .video.frames import in_natural_order

MIN_CLIPS, MIN_UNNAMED_CLIPS = 3, 12
MAX_SEARCHED_FOR_COPIES = 200_000
GLANCE_BYTES = 4096
FRAMES_COMPARED, FRAME_NEARNESS = 24, 0.8
FEW_GROUPS = 5  # to a class
MAX_DECODED, MAX_DECODED_BYTES, LEAST_DECODED_SIDE = 5000, 10**9, 32  # to find near copies before a holdout
NOTABLE_LEAK, MOST_LEFT_OUT = 0.02, 0.9  # shares of a test split


def groups_of(
    table: SampleTable,
    settings: DataSettings,
    copies: list[list[int]] | None = None,
    thumbnails: np.ndarray | None = None,
) -> np.ndarray:
    """Number each row's group: by `data.group_column`, or else by its video and its clip's folder, and by its copies.

    `copies` are lists of rows. Without them, only files with the same bytes are copies. Groups are numbered by their
    first rows, so a table without any has the groups 0, 1, 2 and so on.
    """
    if settings.group_column == OFF:
        return np.arange(len(table))
    links: list[list[Hashable]] = [[file or id for file, id in zip(table.files(), table.columns["id"], strict=True)]]
    if settings.group_column:
        links = [table.columns["group"].tolist()]
    elif not settings.is_video:
        thumbnail_of = partial(_decoded_thumbnail, table, settings) if thumbnails is None else thumbnails.__getitem__
        links.append(_clip_folders(table, settings.has_classes, thumbnail_of))
    if copies is None and len(table) <= MAX_SEARCHED_FOR_COPIES:
        links.append(_contents(table))
    return _connected(len(table), links, copies or [])


def scored_groups(
    parts: Sequence[SampleTable], thumbnails: np.ndarray, settings: DataSettings
) -> tuple[np.ndarray, list[str]]:
    """The group of each row of a training table and any test table. The numbers do not depend on the rows' order.

    Pixels cannot show whether a few scenes will come again. If there is no test table, a warning says what is assumed.
    """
    table = SampleTable.joined(parts, [str(number) for number in range(len(parts))])
    if settings.group_column == OFF:
        return np.argsort(_by_name(table)), []
    order = _by_name(table)
    table, thumbnails, noun = table.take(order), thumbnails[order], settings.noun
    copies = find_copies(thumbnails, classes := _classes(table, settings))
    groups, warnings = groups_of(table, settings, copies.sets, thumbnails), []
    count, needed = len(np.unique(groups)), FEW_GROUPS * max(2, len(np.unique(classes)))
    if settings.group_column:
        if blank := table.columns["group"][order < len(parts[0])].tolist().count(None):
            warnings.append(f"{blank:,} {noun} have nothing in data.group_column, and each counts as a group.")
    elif len(parts) == 1 and count < min(needed, len(table) / 2):
        warnings.append(
            f"The {len(table):,} {noun} show only {count:,} scenes, and what is measured holds for new scenes. If the "
            f"same scenes will come again, pass --data.group_column {OFF}."
        )
    elif len(parts) == 1 and len(copies.in_kinds) > len(table) / 2 and count > len(table) / 2:
        warnings.append(
            f"Most {noun} repeat a few scenes, and what is measured holds only for those. For new scenes, name a "
            "--data.group_column."
        )
    return groups[np.argsort(order)], warnings


def without_leaks(
    train_groups: np.ndarray, test_groups: np.ndarray, test: SampleTable, settings: DataSettings
) -> tuple[np.ndarray, list[str]]:
    """The test rows to score, and a warning if many share a group with a training row."""
    leaks = np.isin(test_groups, train_groups)
    noun, lost = settings.noun, test.class_names() - test.take(np.flatnonzero(~leaks)).class_names()
    lost_classes = f" That leaves nothing of {len(lost):,} classes." if lost and settings.has_classes else ""
    if leaks.sum() <= NOTABLE_LEAK * len(leaks) and not lost_classes:
        return np.flatnonzero(~leaks), []
    found = f"{leaks.sum():,} of the {len(leaks):,} test {noun} are copies of training {noun}, or of their groups"
    if leaks.mean() > MOST_LEFT_OUT:
        return np.arange(len(leaks)), [
            f"{found}. Too few others are left, so the scores include them and are too high."
        ]
    return np.flatnonzero(~leaks), [f"{found}, and are left out of the scores.{lost_classes} See --data.group_column."]


def check_group_column(tables: Iterable[SampleTable], settings: DataSettings) -> None:
    if settings.named_group_column and not any(table.has("group") for table in tables):
        raise UsageError(f"data.group_column: the data has no column {settings.group_column!r} with values in it.")


def held_out_rows(table: SampleTable, settings: DataSettings, note: Callable[[str], object]) -> np.ndarray:
    """The rows to hold out: whole groups, in a seeded order, as near to `data.holdout` as possible."""
    if settings.named_group_column:
        groups = _named_groups(table, settings)
    else:
        groups = groups_of(table, settings, None if settings.group_column else _near_copies(table, settings))
    noun = settings.noun
    distinct, sizes = np.unique(groups, return_counts=True)
    if not settings.group_column:
        if len(table) > MAX_SEARCHED_FOR_COPIES:
            note(f"Copies are not looked for among over {MAX_SEARCHED_FOR_COPIES:,} {noun}, so some may be held out.")
        if len(distinct) == 1 < len(table):
            note(f"All {noun} are spans or copies of one, so those that are held out are no new data.")
            groups = distinct = np.arange(len(table))
            sizes = np.ones_like(groups)
        elif len(distinct) < len(table):
            note(
                f"The {len(table):,} {noun} are held out in {len(distinct):,} groups, which keep copies and the parts "
                f"of a video together. To choose, pass --data.group_column with a column or `{OFF}`."
            )
    if len(distinct) < 2:
        raise UsageError("data.holdout needs at least two images, or two groups, to divide.")
    order = generator(settings.holdout_seed, Purpose.HOLDOUT).permutation(len(distinct))
    if not settings.group_column and len(distinct) < len(table):  # A few large groups may all be of one class.
        order = order[_spread_evenly(_classes(table, settings)[distinct[order]])]
    taken = 1 + np.abs(sizes[order].cumsum()[:-1] - settings.holdout * len(table)).argmin()
    return np.flatnonzero(np.isin(groups, distinct[order[:taken]]))


def divided_near(groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide rows, in their order, into the rest and about `count` last ones. Only a lone group is cut in two."""
    _, first_rows, numbers = np.unique(groups, return_index=True, return_inverse=True)
    order = np.argsort(first_rows[numbers], kind="stable")
    borders = np.flatnonzero(np.diff(groups[order])) + 1
    border = borders[np.abs(len(groups) - count - borders).argmin()] if len(borders) else len(groups) - count
    return order[:border], order[border:]


def every_nth(groups: np.ndarray, n: int, first: int = 0) -> np.ndarray:
    """Mark the rows of every `n`th group, in the order in which they occur. Only a lone group is cut up."""
    _, first_rows, numbers = np.unique(groups, return_index=True, return_inverse=True)
    ranks = first_rows.argsort().argsort()[numbers] if len(first_rows) > 1 else np.arange(len(groups))
    return ranks % n == first


def _named_groups(table: SampleTable, settings: DataSettings) -> np.ndarray:
    check_group_column([table], settings)
    groups, column = Labels.from_values(table.columns["group"]), settings.group_column
    assert groups
    if len(missing := np.flatnonzero(groups.ids == UNLABELLED)):
        raise UsageError(f"data.group_column: {table.columns['id'][missing[0]]} has no {column}.")
    return groups.ids


def _by_name(table: SampleTable) -> np.ndarray:
    names = [f"{id}{span or ''}" for id, span in zip(table.columns["id"], table.columns["span"], strict=True)]
    return np.array(sorted(range(len(table)), key=lambda row: in_natural_order(names[row])), dtype=np.int64)


def _classes(table: SampleTable, settings: DataSettings) -> np.ndarray:
    return table.labels.ids if table.labels and settings.has_classes else np.zeros(len(table), dtype=np.int64)


def _spread_evenly(classes: np.ndarray) -> np.ndarray:
    """An order in which each class comes at its own even pace."""
    places = np.empty(len(classes))
    for label in np.unique(classes):
        own = classes == label
        places[own] = (np.arange(own.sum()) + 0.5) / own.sum()
    return np.argsort(places, kind="stable")


def _near_copies(table: SampleTable, settings: DataSettings) -> list[list[int]] | None:
    """The copies among local images. None if they are too many to decode before the work begins."""
    if settings.is_video or table.is_costly_to_describe or len(table) > MAX_DECODED:
        return None
    files = list(filter(None, table.files()))
    if any("://" in file for file in files) or sum(map(_size, files)) > MAX_DECODED_BYTES:
        return None
    thumbnails = {
        row: each for row in _by_name(table) if (each := _decoded_thumbnail(table, settings, row)) is not None
    }
    rows = np.array(list(thumbnails), dtype=np.int64)
    found = find_copies(np.array(list(thumbnails.values())), _classes(table, settings)[rows])
    return [rows[own].tolist() for own in found.sets]


def _decoded_thumbnail(table: SampleTable, settings: DataSettings, row: int) -> np.ndarray | None:
    """A thumbnail of three channels, however many the image has."""
    with suppress(UnreadableImage):  # It is reported when it is read as data.
        pixels = np.ma.filled(ImageReader(settings).stored_pixels(table.item(row), LEAST_DECODED_SIDE)[..., :3], 0)
        return thumbnail(torch.from_numpy(pixels.astype(np.float32)).permute(2, 0, 1))[
            [0, pixels.shape[2] // 2, -1]
        ].numpy()
    return None


def _size(file: str) -> int:
    with suppress(OSError, ValueError):
        return Path(file).stat().st_size
    return 0


def _connected(rows: int, links: Iterable[list[Hashable]], sets: Iterable[list[int]]) -> np.ndarray:
    """Join the rows of each of `sets`, and those that share a key in any of `links`. None is no key."""
    leaders = list(range(rows))

    def leader(row: int) -> int:
        while leaders[row] != row:
            leaders[row] = leaders[leaders[row]]
            row = leaders[row]
        return row

    def join(first: int, second: int) -> None:
        earlier, later = sorted((leader(first), leader(second)))
        leaders[later] = earlier

    for keys in links:
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(keys):
            if key is not None and (first := first_rows.setdefault(key, row)) != row:
                join(first, row)
    for first, *others in sets:
        for row in others:
            join(first, row)
    return np.array([leader(row) for row in range(rows)], dtype=np.int64)


def _clip_folders(table: SampleTable, has_classes: bool, thumbnail_of: Callable[[int], Any]) -> list[Hashable]:
    """Each image's folder, if that holds frames: its names differ only by a number, and it is no class's folder.

    Without classes to show that, it must be numbered or named for frames. If only numbers tell, the pixels must agree.
    """
    paths = [str(file or id).rpartition("/") for file, id in zip(table.files(), table.columns["id"], strict=True)]
    patterns: dict[str, set[str]] = {}
    folders_of: dict[str | None, set[str]] = {}
    for (folder, _, name), label in zip(paths, table.all_labels(), strict=True):
        own_name = folder.rpartition("/")[2]
        may_be_a_clip = (
            own_name != label if label and has_classes else re.search(r"(?i)\d.*/|frame", f"{own_name}/{name}")
        )
        if may_be_a_clip and "." in name:
            patterns.setdefault(folder, set()).add(re.sub(r"\d+(?=\D*$)", "#", name.rpartition(".")[0]))
            folders_of.setdefault(label, set()).add(folder)
    clips = {folder for folder, own in patterns.items() if len(own) == 1}
    are_named = any(
        re.search("(?i)frame|clip|vid", folder.rpartition("/")[2] + min(patterns[folder])) for folder in clips
    )
    by_class = [len(folders) for label, folders in folders_of.items() if label and has_classes]
    # A class in one or two folders came in batches, and a few numbered folders may be classes.
    in_batches = 2 * sum(count < (2 if are_named else MIN_CLIPS) for count in by_class) > len(by_class)
    if in_batches or len(clips) < (MIN_CLIPS if are_named or by_class else MIN_UNNAMED_CLIPS):
        return []
    keys: list[Hashable] = [folder if folder in clips else None for folder, _, _ in paths]
    return keys if are_named or _look_like_frames(keys, table.all_labels(), thumbnail_of) else []


def _look_like_frames(folders: list[Hashable], labels: list[str | None], thumbnail_of: Callable[[int], Any]) -> bool:
    """Whether an image is nearer to the next in its folder than to one of its class in another folder."""
    random, ratios = generator(0, Purpose.SUBSET), []
    rows = [row for row in range(len(folders) - 1) if folders[row] and folders[row] == folders[row + 1]]
    for row in random.permutation(rows)[:FRAMES_COMPARED].tolist():
        others = [
            other for other in random.choice(rows, min(len(rows), 1000)).tolist() if folders[other] != folders[row]
        ]
        others = [other for other in others if labels[other] == labels[row]] or others
        pictures = [thumbnail_of(each) for each in (row, row + 1, *others[:1])]
        if others and all(picture is not None for picture in pictures):
            near, far = (np.linalg.norm(pictures[0] - picture) for picture in pictures[1:])
            ratios.append(near / (far or 1))
    return bool(ratios and np.median(ratios) < FRAME_NEARNESS)


def _contents(table: SampleTable) -> list[Hashable]:
    """A key that each row shares with its exact copies. Few files are read whole: the others differ sooner."""
    fetchers, files = table.columns["fetch"], table.files()

    def key_of(row: int, depth: int) -> Hashable:
        if "://" in (files[row] or "") or (table.is_costly_to_describe and not files[row]):
            return None  # It would have to be downloaded or decoded.
        with suppress(UnreadableImage), as_unreadable():
            return _content_key(files[row] if table.is_costly_to_describe else fetchers[row](), depth)
        return None

    keys: list[Hashable] = [()] * len(table)
    for depth in range(3):
        counts = Counter(keys)
        keys = [
            (key, deeper) if key is not None and counts[key] > 1 and (deeper := key_of(row, depth)) else None
            for row, key in enumerate(keys)
        ]
    return keys


def _content_key(stored: object, depth: int) -> Hashable:
    """At depth 0 a file's size, at 1 a glance at its middle, and at 2 its hash. Data in memory is hashed at once."""
    if not isinstance(stored, str | os.PathLike):
        content = stored if isinstance(stored, bytes) else np.asarray(stored, dtype=np.float32).tobytes()
        return content and hashlib.sha256(content).digest()
    size = Path(stored).stat().st_size
    if depth == 0:
        return size
    with Path(stored).open("rb") as file:
        if depth == 2:
            return hashlib.file_digest(file, "sha256").digest()
        file.seek(size // 2)
        return hash(file.read(GLANCE_BYTES))
