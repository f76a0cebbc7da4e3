"""Images in zip and tar files, WebDataset shards among them. Nothing is ever unpacked to disk."""

import itertools
import json
import tarfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...common.errors import UsageError, first_line
from ...common.text_files import decode_text
from ..formats import (
    HEADER_BYTES,
    MAX_FILE_BYTES,
    TOO_LARGE,
    UnreadableImage,
    has_image_suffix,
    has_media_suffix,
    has_video_suffix,
    is_media,
)
from ..image_set import Description, ImageSet, Item, Labels, label_name
from ..settings import DataSettings
from ..streams import Fetched
from .annotations import Annotations, in_text_file
from .archive_members import (
    DAMAGE,
    Member,
    tar_members,
    walk_tar,
    zip_members,
)
from .feature_files import FEATURE_FILES, feature_files
from .files import is_url, open_url
from .frame_folders import gather_frames
from .label_tables import LabelledFiles
from .lists import LIST_SUFFIXES
from .mask_pairs import paired_masks
from .masks import MASKS, find_masks, image_of_mask, mask_folder, masks_note
from .source import Source
from .splits import HELD_OUT, NOT_IMAGES, VIDEOS, split_in_cell, split_named

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ZIP_SUFFIXES = (".zip",)
MAX_COMPRESSED_TAR_BYTES = 2**30  # It cannot be read out of order, so its images are held in memory.
MAX_SIDECAR_BYTES = 2**20
DESCRIPTION = "/description"  # a key among the sidecars' that no suffix can have
SPLIT = "/split"


class ArchiveImages(ImageSet):
    def __init__(self, names: list[str], fetchers: list[Callable[[], bytes]]) -> None:
        self.names = names
        self.fetchers = fetchers

    def __len__(self) -> int:
        return len(self.names)

    def fetch(self, index: int) -> bytes:
        return self.fetchers[index]()

    def id(self, index: int) -> str:
        return self.names[index]


def open_archive(path: Path, settings: DataSettings) -> Source:
    skipped = Counter[str]()
    fetchers: dict[str, Callable[[], bytes]] = {}
    columns: dict[str, dict[str, Any]] = {}  # by the key that an image shares with its sidecar files
    others: dict[str, Callable[[], bytes]] = {}
    held = 0
    try:
        for member in zip_members(path) if path.name.lower().endswith(ZIP_SUFFIXES) else tar_members(path, skipped):
            if member.fetch is None and (held := held + member.size) > MAX_COMPRESSED_TAR_BYTES:
                raise UsageError(
                    f"{path} is a compressed tar of over {MAX_COMPRESSED_TAR_BYTES >> 30} GiB, which cannot be read "
                    "out of order. Decompress it to a plain .tar, or pass --data.streaming."
                )
            if fetch := _image_or_columns(member, settings, columns, others, skipped):
                fetchers[member.name] = fetch
    except (*DAMAGE, OSError) as error:
        if not fetchers:
            raise UsageError(f"Cannot read {path} as an archive: {first_line(error)}") from error
        skipped[f"damaged parts of {path.name}"] += 1

    features, masks = feature_files([*fetchers, *others]), find_masks(sorted(fetchers), lambda name: fetchers[name]())
    skipped.update({FEATURE_FILES: len(features), MASKS: len(masks)})
    names = sorted(fetchers.keys() - features - masks)
    images = ArchiveImages(names, [fetchers[name] for name in names])
    images.masks = paired_masks(names, masks, partial(_fetched, {name: fetchers[name] for name in masks}))
    rows = [columns.get(_key(name), {}) for name in names]
    images.labels = Labels.from_values(row.get(settings.label_column or "cls") for row in rows)
    images.groups = Labels.from_values(row.get(settings.group_column or "") for row in rows)
    if any(DESCRIPTION in row for row in rows):
        images.descriptions = [row.get(DESCRIPTION, Description(())) for row in rows]
    samples, _ = gather_frames(images, names, settings, skipped)
    labelled = LabelledFiles(path, samples, sorted(others.keys() - features), lambda name: others[name](), settings)
    named = (columns.get(_key(str(samples.id(row))), {}).get(SPLIT) for row in range(len(samples)))
    source = labelled.source("a local archive", {row: split for row, split in enumerate(named) if split})
    source.skipped += skipped
    source.notes += [masks_note(masks)] if masks else []
    return source


@dataclass(frozen=True)
class TarShard:
    """One tar file of a stream, on a disk or at a URL."""

    location: str
    settings: DataSettings
    is_held_out: bool = False

    def __call__(self) -> Iterator[Item]:
        shard = self.location.partition("?")[0].rpartition("/")[2]
        with open_url(self.location) if is_url(self.location) else Path(self.location).open("rb") as file:
            try:
                with tarfile.open(fileobj=file, mode="r|*") as tar:
                    for key, members in itertools.groupby(walk_tar(tar, Counter()), lambda member: _key(member.name)):
                        yield from self._sample(shard, key, members)
            except DAMAGE as error:
                yield Item(
                    shard, None, Fetched(UnreadableImage(f"a part of this shard is damaged: {first_line(error)}"))
                )

    def _sample(self, shard: str, key: str, members: Iterator[Member]) -> Iterator[Item]:
        folders = key.split("/")[:-1]
        # A stream cannot tell which folders are its top ones, so the first that is named for a split decides.
        if not self.is_held_out and (split := next(filter(None, map(split_named, folders)), None)) in HELD_OUT:
            warnings.warn(f"Images in a {split} folder of a streamed tar are not trained on.", stacklevel=1)
            return
        columns: dict[str, dict[str, Any]] = {}
        others: dict[str, Callable[[], bytes]] = {}
        fetchers = {
            member.name: fetch
            for member in members
            if (fetch := _image_or_columns(member, self.settings, columns, others, Counter()))
        }
        if not self.is_held_out and (split := columns.get(key, {}).get(SPLIT)) in HELD_OUT:
            warnings.warn(f"Samples of a streamed tar whose .json says {split} are not trained on.", stacklevel=1)
            return
        masks = find_masks(list(fetchers), lambda name: fetchers[name]()) if len(fetchers) > 1 else set()
        images = [(name, fetch) for name, fetch in fetchers.items() if name not in masks]
        _warn_of_what_a_stream_misses([name for name, _ in images], masks, others, bool(columns.get(key)))
        if self.settings.is_video and self.settings.frame_folders:
            if any(has_image_suffix(name) for name, _ in images):
                warnings.warn(
                    "Images in a streamed tar are left out. For folders of frames, do not stream it.", stacklevel=1
                )
            images = [(name, fetch) for name, fetch in images if not has_image_suffix(name)]
        label = columns.get(key, {}).get(self.settings.label_column or "cls", folders[-1] if folders else None)
        description = columns.get(key, {}).get(DESCRIPTION)
        yield from (Item(f"{shard}/{name}", label_name(label), fetch, None, description) for name, fetch in images)


def _warn_of_what_a_stream_misses(images: list[str], masks: set[str], others: Iterable[str], is_labelled: bool) -> None:
    """Warn about one sample of a streamed tar. The texts name no sample, so that each is shown only once."""
    texts = ["Masks beside the images of a streamed tar are left out."] * bool(masks)
    if any(image_of_mask(name) or mask_folder(name.rpartition("/")[0]) for name in images):
        texts.append("Some files in a streamed tar are named like masks. To leave masks out, do not stream it.")
    for name in others:
        if name.lower().endswith(".json") and images and not is_labelled:
            texts.append("The .json files in a streamed tar are not used, unless --data.label_column names a key.")
        elif name.lower().endswith((".csv", ".tsv", ".jsonl", ".xml")):
            texts.append(
                f"The .{name.rpartition('.')[2]} files in a streamed tar are not used. Do not stream it to use a table."
            )
    for text in texts:
        warnings.warn(text, stacklevel=1)


def _image_or_columns(
    member: Member,
    settings: DataSettings,
    columns: dict[str, dict[str, Any]],
    others: dict[str, Callable[[], bytes]],
    skipped: Counter[str],
) -> Callable[[], bytes] | None:
    """Return a function that fetches the image. A WebDataset sidecar (`.cls`, `.txt`, `.json`) goes into `columns`.

    Any other file goes into `others`, with a function that fetches it if it may be a table.
    """
    key, extension = _key(member.name), _extension(member.name)
    is_known = has_media_suffix(member.name, settings.is_video)
    if not is_known and has_video_suffix(member.name):
        skipped[VIDEOS] += 1
        return None
    if member.size > MAX_FILE_BYTES:
        if is_known:
            return Fetched(UnreadableImage(TOO_LARGE))
        skipped[NOT_IMAGES] += 1
        return None
    content = None
    if not (member.fetch and is_known):
        content = member.read(member.size if member.fetch is None or member.size <= MAX_SIDECAR_BYTES else HEADER_BYTES)
        if not is_known and not is_media(content[:HEADER_BYTES], settings.is_video):
            if not _read_sidecar(member.name, content, settings, columns.setdefault(key, {})):
                is_table = member.name.lower().endswith(LIST_SUFFIXES)
                others[member.name] = member.fetch or Fetched(content if is_table else b"")
            return None
    if settings.image_column and extension != settings.image_column.lower():
        skipped[f"images that are not .{settings.image_column}"] += 1
        return None
    return member.fetch or Fetched(content)


def _read_sidecar(name: str, content: bytes, settings: DataSettings, row: dict[str, Any]) -> bool:
    """Add what the file `name` says about its sample to `row`. Return whether it is a sidecar that the settings use."""
    extension = _extension(name)
    wanted = {settings.named_label_column or "cls", settings.group_column}
    if extension in wanted:
        row[extension] = decode_text(content, name)
    elif settings.reads_captions and extension == (settings.caption_column or "txt"):
        row[DESCRIPTION] = in_text_file(decode_text(content, name))
    elif extension == "json":
        with suppress(ValueError, AttributeError, RecursionError):
            record = json.loads(content)
            if split := split_in_cell(record.get("split")):
                row[SPLIT] = split
            named = (settings.named_label_column, settings.group_column)
            row |= {column: label_name(value) for column, value in record.items() if column in named}
            if description := Annotations.find(record, settings).description(record):
                row.setdefault(DESCRIPTION, description)
        return bool(settings.named_label_column or settings.group_column or settings.reads_captions)
    else:
        return False
    return True


def _fetched(fetchers: dict[str, Callable[[], bytes]], name: str) -> bytes:
    return fetchers[name]()


def _key(name: str) -> str:
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _extension(name: str) -> str:
    return name[len(_key(name)) + 1 :].lower()
