"""The files in zip and tar archives, WebDataset shards among them. Nothing is ever unpacked to disk."""

import itertools
import lzma
import os
import tarfile
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from ...common.errors import UsageError, first_line
from ..formats import MAX_FILE_BYTES, TAR_SUFFIXES, TOO_LARGE, UnreadableImage, has_image_suffix, is_system_file
from ..settings import DataSettings
from ..table import Fetched, Item, label_name
from .files import Listing, is_url, open_url
from .listings import Files, sample_key
from .masks import is_named_like_a_mask, mask_folder
from .source import HELD_OUT, Source, split_named

MAX_COMPRESSED_TAR_BYTES = 2**30  # It cannot be read out of order, so its files are held in memory.
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)

Member = tuple[str, Callable[[], bytes]]  # a name, and a picklable way to fetch the file


def list_archive(path: Path) -> Listing:
    skipped, members, held = Counter[str](), dict[str, Callable[[], bytes]](), 0
    try:
        for name, fetch in (
            _tar_members(path, skipped) if path.name.lower().endswith(TAR_SUFFIXES) else _zip_members(path)
        ):
            members[name] = fetch
            if (held := held + getattr(fetch, "size", 0)) > MAX_COMPRESSED_TAR_BYTES:
                raise UsageError(
                    f"{path} is a compressed tar of over {MAX_COMPRESSED_TAR_BYTES >> 30} GiB, which cannot be read "
                    "out of order. Decompress it to a plain .tar, or pass --data.streaming."
                )
    except (*DAMAGE, OSError) as error:
        if not members:
            raise UsageError(f"Cannot read {path} as an archive: {first_line(error)}") from error
        skipped[f"damaged parts of {path.name}"] += 1
    return Listing(path, sorted(members), skipped, members)


@dataclass(frozen=True)
class TarShard:
    """One tar file of a stream, on a disk or at a URL. Its warnings name no sample, so each is shown only once."""

    location: str
    settings: DataSettings
    is_held_out: bool = False

    def __call__(self) -> Iterator[Item]:
        shard = self.location.partition("?")[0].rpartition("/")[2]
        with open_url(self.location) if is_url(self.location) else Path(self.location).open("rb") as file:
            try:
                with tarfile.open(fileobj=file, mode="r|*") as tar:
                    for key, members in itertools.groupby(_walk(tar, Counter()), lambda member: sample_key(member[0])):
                        for item in self._sample(key.split("/")[:-1], dict(members)):
                            yield item._replace(id=f"{shard}/{item.id}")
            except DAMAGE as error:
                damage = UnreadableImage(f"a part of this shard is damaged: {first_line(error)}")
                yield Item(shard, None, Fetched(damage))

    def _sample(self, folders: list[str], members: dict[str, Callable[[], bytes]]) -> Iterator[Item]:
        """The rows of files that share a name, and lie in `folders`."""
        # A stream cannot tell which folders are its top ones, so the first that is named for a split decides.
        if not self.is_held_out and (split := next(filter(None, map(split_named, folders)), None)) in HELD_OUT:
            _warn(f"Images in a {split} folder of a streamed tar are not trained on.")
            return
        source = Source(self.location, self.settings, {})
        files = Files.sort(Listing(Path(), list(members), members=members), source)
        items = list(files.rows(source))
        for note in source.notes:
            _warn(note)
        _warn_of_what_a_stream_misses(files, any(item.label for item in items))
        for item in items:
            if item.split in HELD_OUT and not self.is_held_out:
                _warn(f"Samples of a streamed tar whose .json says {item.split} are not trained on.")
            elif self.settings.is_video and self.settings.frame_folders and has_image_suffix(str(item.id)):
                _warn("Images in a streamed tar are left out. For folders of frames, do not stream it.")
            else:
                yield item._replace(label=item.label or label_name(folders[-1] if folders else None))


def _warn_of_what_a_stream_misses(files: Files, is_labelled: bool) -> None:
    if files.masks:
        _warn("Masks beside the images of a streamed tar are left out.")
    if any(is_named_like_a_mask(name) or mask_folder(name.rpartition("/")[0]) for name in files.media):
        _warn("Some files in a streamed tar are named like masks. To leave masks out, do not stream it.")
    for suffix in {name.rpartition(".")[2].lower() for name in files.others}:
        if suffix == "json" and files.media and not is_labelled:
            _warn("The .json files in a streamed tar are not used, unless --data.label_column names a key.")
        elif suffix in ("csv", "tsv", "jsonl", "xml"):
            _warn(f"The .{suffix} files in a streamed tar are not used. Do not stream it to use a table.")


def _warn(text: str) -> None:
    warnings.warn(text, stacklevel=1)


def _clean(name: str) -> str | None:
    """Normalise a member's path. None for system files such as .DS_Store, and for files in hidden folders."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    hidden = any(map(is_system_file, parts)) or any(part.startswith(".") for part in parts[:-1])
    return None if hidden else "/".join(parts)


def _tar_members(path: Path, skipped: Counter[str]) -> Iterator[Member]:
    is_plain = False
    with suppress(tarfile.ReadError), tarfile.open(path, "r:"):
        is_plain = True
    with tarfile.open(path, "r:" if is_plain else "r|*") as tar:
        yield from _walk(tar, skipped, path if is_plain else None)


def _walk(tar: tarfile.TarFile, skipped: Counter[str], seekable: Path | None = None) -> Iterator[Member]:
    """The files in `tar`. They are read now, unless they can be found again in the file `seekable`."""

    class Header(tarfile.TarInfo):
        """Records a bad or missing header, which tarfile would take for the end of the archive."""

        ended = damaged = False

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                cls.ended |= kind == "EOFHeaderError"
                cls.damaged |= kind in ("InvalidHeaderError", "TruncatedHeaderError") or not cls.ended
                raise
            cls.ended = False
            return header

    tar.tarinfo, tar.ignore_zeros = Header, True  # so it reads on past damage, and through joined archives
    while entry := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # It would remember every entry.
        if entry.isdir() or not (name := _clean(entry.name)):
            continue
        if not entry.isfile() or entry.issparse():
            skipped["links and special files in an archive"] += 1
        elif entry.size > MAX_FILE_BYTES:
            yield name, Fetched(UnreadableImage(TOO_LARGE))
        elif seekable:
            yield name, partial(_read_span, seekable, entry.offset_data, entry.size)
        elif file := tar.extractfile(entry):
            yield name, Fetched(file.read())
    if Header.damaged:
        raise tarfile.ReadError("a header is damaged or missing")


def _read_span(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _zip_members(path: Path) -> Iterator[Member]:
    _open_zip.cache_clear()  # The file may have been replaced since an earlier run in this process.
    for entry in _open_zip(path, os.getpid()).infolist():
        name = entry.filename
        if not entry.flag_bits & 0x800:  # Many tools write UTF-8 names without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if entry.flag_bits & 0x1:
            raise UsageError(f"{path} is encrypted. Save it without a password.")
        if entry.is_dir() or not (clean := _clean(name)):
            continue
        if entry.file_size > MAX_FILE_BYTES:
            yield clean, Fetched(UnreadableImage(TOO_LARGE))
        else:
            yield clean, partial(_read_zipped, path, entry.filename, entry.file_size)


def _read_zipped(path: Path, name: str, size: int) -> bytes:
    with _open_zip(path, os.getpid()).open(name) as file:
        return file.read(size)


@lru_cache(maxsize=128)
def _open_zip(path: Path, process: int) -> zipfile.ZipFile:
    """Open a zip file once for each process, because forked workers would share a position in the file."""
    return zipfile.ZipFile(path)
