"""The files in a zip or tar archive, and ways to read them in place."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from ...common.errors import UsageError
from .splits import is_system_file

DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError)


class Member(NamedTuple):
    name: str
    size: int
    read: Callable[[int], bytes]  # reads that many bytes from the start; in a stream, only once
    fetch: Callable[[], bytes] | None  # a picklable way to get it later, if there is one


def _clean(name: str) -> str | None:
    """Normalise a member's path. None for system files such as .DS_Store, and for files in hidden folders."""
    parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    hidden = any(map(is_system_file, parts)) or any(part.startswith(".") for part in parts[:-1])
    return None if hidden else "/".join(parts)


def tar_members(path: Path, skipped: Counter[str]) -> Iterator[Member]:
    plain = False
    with suppress(tarfile.ReadError), tarfile.open(path, "r:"):
        plain = True
    with tarfile.open(path, "r:" if plain else "r|*") as tar:
        yield from walk_tar(tar, skipped, path if plain else None)


def walk_tar(tar: tarfile.TarFile, skipped: Counter[str], seekable: Path | None = None) -> Iterator[Member]:
    def read(entry: tarfile.TarInfo, size: int) -> bytes:
        file: IO[bytes] | None = tar.extractfile(entry)
        return file.read(size) if file else b""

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
                cls.damaged |= kind in ("InvalidHeaderError", "TruncatedHeaderError") or (
                    not cls.ended and kind != "EOFHeaderError"
                )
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
            continue
        fetch = partial(_read_span, seekable, entry.offset_data, entry.size) if seekable else None
        yield Member(name, entry.size, partial(read, entry), fetch)
    if Header.damaged:
        raise tarfile.ReadError("a header is damaged or missing")


def _read_span(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def zip_members(path: Path) -> Iterator[Member]:
    _open_zip.cache_clear()  # The file may have been replaced since an earlier run in this process.
    for entry in _open_zip(path, os.getpid()).infolist():
        name = entry.filename
        if not entry.flag_bits & 0x800:  # Many tools write UTF-8 names without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if entry.flag_bits & 0x1:
            raise UsageError(f"{path} is encrypted. Save it without a password.")
        if not entry.is_dir() and (clean := _clean(name)):
            read = partial(_read_zipped, path, entry.filename)
            yield Member(clean, entry.file_size, read, partial(read, entry.file_size))


def _read_zipped(path: Path, name: str, size: int) -> bytes:
    with _open_zip(path, os.getpid()).open(name) as file:
        return file.read(size)


@lru_cache(maxsize=128)
def _open_zip(path: Path, process: int) -> zipfile.ZipFile:
    """Open a zip file once for each process, because forked workers would share a position in the file."""
    return zipfile.ZipFile(path)
