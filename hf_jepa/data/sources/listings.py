"""Opening a folder's files as a source: images, or the tables and archives that hold them."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from ...common.errors import UsageError
from ..formats import OTHER_VIDEO_SUFFIXES, has_video_suffix
from ..image_set import ImageSet, Labels
from ..settings import DataSettings
from .containers import CONTAINER_SUFFIXES, join_splits, open_containers
from .described_folders import UNLISTED, caption_files, listed_path, open_described, read_captions, unlisted_count
from .files import FileImages
from .folders import is_media_file
from .frame_folders import GatheredVideos, gather_frames
from .lists import LIST_SUFFIXES, open_list
from .source import Source, Split
from .splits import (
    HELD_OUT,
    NOT_IMAGES,
    TRAIN,
    VIDEOS,
    divide_by_column,
    divide_by_folders,
    splits_of_files,
)

METADATA_FILES = ("metadata.csv", "metadata.jsonl")


def open_listing(root: Path, names: list[str], settings: DataSettings, skipped: Counter[str]) -> Source:
    """Open the files `names`, which are relative to `root`, as one source."""
    images: list[str] = []
    others: list[str] = []
    for name in names:
        if not settings.is_video and has_video_suffix(name):
            skipped[VIDEOS] += 1
        elif name.lower().endswith(OTHER_VIDEO_SUFFIXES):
            skipped["videos in formats that are not read"] += 1
        else:
            (images if is_media_file(root, name, settings.is_video) else others).append(name)
    files, images = gather_frames(FileImages(root, images), images, settings, skipped)
    containers = [name for name in others if name.lower().endswith(CONTAINER_SUFFIXES)]
    lists = [name for name in others if name.lower().endswith(LIST_SUFFIXES) and "/" not in name]
    tables = [name for name in lists if not name.lower().endswith(".txt")]
    metadata = [name for name in others if name.rpartition("/")[2].lower() in METADATA_FILES]
    sidecars = caption_files(images, others) if settings.reads_captions else {}

    if source := _open_split_lists(root, lists, images, settings):
        skipped[NOT_IMAGES] += sum(name not in lists for name in others)
    elif containers and (len(containers) >= len(images) or TRAIN in splits_of_files(containers).values()):
        source = open_containers({name: str(root / name) for name in containers}, settings)
        skipped["loose images beside the tables or archives"] += len(images)
        skipped[NOT_IMAGES] += len(others) - len(containers)
    elif described := open_described(root, files, images, _describing(metadata, lists, sidecars, settings), settings):
        source, used = described
        skipped[NOT_IMAGES] += len(others) - len(used)
    elif not images and tables:
        source = open_containers({name: str(root / name) for name in tables}, settings)
        skipped[NOT_IMAGES] += len(others) - len(tables)
    else:
        if sidecars:
            files.descriptions = [read_captions(root, sidecars.get(name)) for name in images]
        listed = _label_from_metadata(root, files, metadata, settings) | _held_out_by_lists(root, lists, settings)
        source = Source(_moved(divide_by_folders(files, images, skipped), listed), f"a local {settings.media} folder")
        skipped["tables or archives beside the images"] += len(containers)
        skipped[NOT_IMAGES] += len(others) - len(containers) - len(metadata) - len(set(sidecars.values()))
    source.skipped += skipped
    return source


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
        for split in open_list(root / table, settings).splits.values()
        if isinstance(split, ImageSet)
        for index in range(len(split))
    }


def _label_from_metadata(root: Path, images: ImageSet, tables: list[str], settings: DataSettings) -> dict[str, str]:
    """Label `images` from metadata files, as `datasets`' imagefolder does, but keep the images that are not listed.

    Returns the split of each image that a `split` column takes out of training.
    """
    splits: dict[str, str] = {}
    labels: dict[str, str | None] = {}
    groups: dict[str, str | None] = {}
    for table in tables:
        folder = table[: table.rfind("/") + 1]
        for split, rows in open_list(root / table, settings).splits.items():
            assert isinstance(rows, ImageSet)
            splits |= {f"{folder}{rows.id(index)}": split for index in range(len(rows)) if split != TRAIN}
            for column, found in ((rows.labels, labels), (rows.groups, groups)):
                found |= (
                    {f"{folder}{rows.id(index)}": column.name(index) for index in range(len(rows))} if column else {}
                )
    if tables:
        names = [str(images.id(index)) for index in range(len(images))]
        # A folder of frames may be listed as itself, or frame by frame.
        first_files = images.first_files() if isinstance(images, GatheredVideos) else names
        pairs = list(zip(names, first_files, strict=True))
        images.labels, images.groups = (
            Labels.from_values(found.get(name, found.get(file)) for name, file in pairs) for found in (labels, groups)
        )
        splits |= {name: splits[file] for name, file in pairs if file in splits}
    elif settings.label_column:
        raise UsageError("data.label_column: a folder has no columns, unless it holds a metadata.csv.")
    return splits


def _held_out_by_lists(root: Path, lists: list[str], settings: DataSettings) -> dict[str, str]:
    """Map each image that a list such as `test.csv` names to its split, for a folder with no `train.csv`."""
    splits: dict[str, str] = {}
    for name, split in splits_of_files(lists).items():
        if split in HELD_OUT:
            with suppress(UsageError):  # some other table
                for rows in open_list(root / name, settings).splits.values():
                    assert isinstance(rows, ImageSet)
                    splits |= {str(rows.id(index)): split for index in range(len(rows))}
    return splits


def _moved(splits: dict[str, Split], split_of: dict[str, str]) -> dict[str, Split]:
    """Return `splits` with each training image that `split_of` names moved to the split that it gives."""
    train = splits.get(TRAIN)
    if not split_of or not isinstance(train, ImageSet):
        return splits
    moved = divide_by_column(
        train, [split_of.get(str(train.id(index)), TRAIN) for index in range(len(train))], Counter()
    )
    others = {name: split for name, split in splits.items() if name != TRAIN}
    return others | {
        name: join_splits([("listed", split), (name, others[name])]) if name in others else split
        for name, split in moved.items()
    }
