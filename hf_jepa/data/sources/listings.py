"""Opening a folder's files as a source: images, or the tables and archives that hold them."""

import os
from collections import Counter
from pathlib import Path

from ...common.errors import UsageError
from ..formats import OTHER_VIDEO_SUFFIXES, has_video_suffix
from ..image_set import ImageSet
from ..settings import DataSettings
from .containers import CONTAINER_SUFFIXES, open_containers
from .described_folders import UNLISTED, caption_files, listed_path, open_described, read_captions, unlisted_count
from .feature_files import FEATURE_FILES, feature_files
from .files import FileImages
from .folders import is_media_file
from .frame_folders import gather_frames
from .label_tables import LabelledFiles, is_metadata
from .lists import LIST_SUFFIXES, open_list
from .mask_pairs import paired_masks, share_masks
from .masks import MASKS, find_masks, masks_note
from .sidecars import beside_samples, unread_annotations
from .source import Source
from .splits import (
    HELD_OUT,
    NOT_IMAGES,
    TRAIN,
    VIDEOS,
    divide_by_folders,
    splits_of_files,
)

NAMED_TABLES = 5


def open_listing(root: Path, names: list[str], settings: DataSettings, skipped: Counter[str]) -> Source:
    """Open the files `names`, which are relative to `root`, as one source."""
    images: list[str] = []
    others: list[str] = []
    features = feature_files(names, root)
    for name in names:
        if name in features:
            skipped[FEATURE_FILES] += 1
        elif not settings.is_video and has_video_suffix(name):
            skipped[VIDEOS] += 1
        elif name.lower().endswith(OTHER_VIDEO_SUFFIXES):
            skipped["videos in formats that are not read"] += 1
        else:
            (images if is_media_file(root, name, settings.is_video) else others).append(name)
    if masks := find_masks(images, root.joinpath):
        skipped[MASKS] += len(masks)
        images = [name for name in images if name not in masks]
    stills = FileImages(root, images)
    stills.masks = paired_masks(images, masks, root.joinpath)
    files, images = gather_frames(stills, images, settings, skipped)
    containers = [name for name in others if name.lower().endswith(CONTAINER_SUFFIXES)]
    lists = [name for name in others if name.lower().endswith(LIST_SUFFIXES) and "/" not in name]
    tables = [name for name in lists if not name.lower().endswith(".txt")]
    metadata = [name for name in others if is_metadata(name)]
    sidecars = caption_files(images, others) if settings.reads_captions else {}

    if source := _open_split_lists(root, lists, images, settings):
        share_masks(stills, source.image_sets)
        unused = [name for name in others if not splits_of_files(lists).get(name)]
        skipped[NOT_IMAGES] += sum(name not in lists for name in others)
        source.notes += _unused(images, unused, "the lists that are named for splits come first")
    elif containers and (len(containers) >= len(images) or TRAIN in splits_of_files(containers).values()):
        source = open_containers({name: str(root / name) for name in containers}, settings)
        skipped["loose images beside the tables or archives"] += len(images)
        skipped[NOT_IMAGES] += len(others) - len(containers)
        unused = [name for name in others if name not in containers]
        source.notes += _unused(images, unused, "labels are read only from inside the archives or tables beside it")
    elif described := open_described(root, files, images, _describing(metadata, lists, sidecars, settings), settings):
        source, used = described
        skipped[NOT_IMAGES] += len(others) - len(used)
    elif not images and tables:
        source = open_containers({name: str(root / name) for name in tables}, settings)
        skipped[NOT_IMAGES] += len(others) - len(tables)
    else:
        if sidecars:
            files.descriptions = [read_captions(root, sidecars.get(name)) for name in images]
        captions = set(sidecars.values())
        others = [name for name in others if name not in captions and name not in containers]
        labelled = LabelledFiles(root, files, others, lambda name: (root / name).read_bytes(), settings)
        source = labelled.source(f"a local {settings.media} folder")
        skipped["tables or archives beside the images"] += len(containers)
        source.notes += unread_annotations(containers)
    source.skipped += skipped
    source.root, source.names = root, [name for name in names if name not in features]
    source.notes += [masks_note(masks)] if masks else []
    return source


def _unused(images: list[str], others: list[str], reason: str) -> list[str]:
    """Notes on the files among `others` that may hold labels. `reason` says why tables are not used."""
    sidecars = beside_samples(images, others)
    tables = [name for name in others if name.lower().endswith((".csv", ".tsv", ".jsonl")) and name not in sidecars]
    notes = [f"{name} is not used, because {reason}." for name in tables[:NAMED_TABLES]]
    return notes + unread_annotations(others, sidecars)


def _describing(metadata: list[str], lists: list[str], sidecars: dict[str, str], settings: DataSettings) -> list[str]:
    """The tables of a folder that may hold its captions or spans."""
    if not settings.reads_captions:
        return metadata if settings.spans and settings.is_video else []
    if metadata or sidecars:
        return metadata
    return [name for name in lists if not name.lower().endswith(".txt") or name.lower() == "captions.txt"]


def _open_split_lists(root: Path, lists: list[str], images: list[str], settings: DataSettings) -> Source | None:
    """Open `train.csv` and its siblings. None if there are none, or they do not list the folder's images."""
    named = {name: str(root / name) for name, split in splits_of_files(lists).items() if split}
    if TRAIN not in splits_of_files(list(named)).values():
        return None
    try:
        listed = _listed_files(root, list(named), settings)
    except UsageError:
        if TRAIN in splits_of_files(images).values():
            return None  # The folders say what the splits are.
        raise
    unlisted = unlisted_count(images, listed)
    if images and unlisted == len(images) and TRAIN in splits_of_files(images).values():
        return None
    source = open_containers(named, settings)
    if unlisted:  # The lists may spell them otherwise.
        listed |= {os.path.relpath(str(rows.file(row)), root) for rows in source.image_sets for row in range(len(rows))}
        unlisted = unlisted_count(images, listed)
    by_folder = divide_by_folders(FileImages(root, images), images, Counter())
    for name in set(HELD_OUT) & by_folder.keys() - source.splits.keys():
        held_out = by_folder[name]
        if isinstance(held_out, ImageSet) and not any(held_out.id(index) in listed for index in range(len(held_out))):
            source.splits[name] = held_out
            unlisted -= len(held_out)
    source.skipped[UNLISTED] += unlisted
    return source


def _listed_files(root: Path, tables: list[str], settings: DataSettings) -> set[str]:
    """The paths that `tables` list, relative to `root`."""
    return {
        listed_path(root, table, str(split.id(index)), settings)
        for table in tables
        for split in open_list(root / table, settings, search=False).image_sets
        for index in range(len(split))
    }
