"""Files on a disk or at a URL: listing those below a folder, and fetching one."""

import io
import os
import unicodedata
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import quote

import fsspec
import tenacity

from ...common.errors import UsageError
from ..decoding import open_file
from ..formats import MAX_FILE_BYTES, TOO_LARGE, VIDEO_SUFFIXES, UnreadableImage, is_system_file
from ..reading import as_unreadable
from ..settings import DataSettings
from .source import Source

TIMEOUT_SECONDS = 30
ATTEMPTS = 3


@dataclass(slots=True)
class File:
    """An `Item.fetch` for a path below `root`, an absolute path or a URL."""

    root: Path
    path: str
    is_video: bool = False

    @property
    def file(self) -> str:
        return self.path if is_url(self.path) or self.path.startswith("/") else f"{self.root}/{self.path}"

    def __call__(self) -> Path | bytes:
        if is_url(self.path):
            return _download(self.path)
        if self.path.isascii() and not self.is_video:
            return self.root / self.path
        # macOS stores accents apart from their letters, and most editors save them joined.
        spellings = dict.fromkeys([self.path, *(unicodedata.normalize(form, self.path) for form in ("NFC", "NFD"))])
        # A table often gives only a video's id.
        suffixes = ["", *VIDEO_SUFFIXES, *map(str.upper, VIDEO_SUFFIXES)] if self.is_video else [""]
        paths = (self.root / f"{name}{suffix}" for suffix in suffixes for name in spellings)
        return next(filter(Path.exists, paths), self.root / self.path)


@dataclass(frozen=True)
class Listing:
    """The files below a folder or in an archive."""

    root: Path
    names: list[str]  # sorted, relative paths
    skipped: Counter[str] = field(default_factory=Counter)
    members: dict[str, Callable[[], bytes]] | None = None  # of an archive

    @classmethod
    def of_folder(cls, root: Path, source: Source) -> "Listing":
        return source.listed(root.absolute(), partial(_list_folder, root))

    def fetcher(self, name: str) -> Callable[[], Any]:
        return File(self.root, name) if self.members is None else self.members[name]

    def read(self, name: str, size: int = -1) -> bytes:
        try:
            with as_unreadable(), open_file(self.fetcher(name)()) as file:
                return file.read(size)
        except UnreadableImage as error:
            raise UsageError(f"Cannot read {self.root / name}: {error}.") from error


def files_root(settings: DataSettings, table_folder: Path) -> Path:
    if not settings.root:
        return table_folder
    if not (root := Path(settings.root).expanduser()).is_dir():
        raise UsageError(f"data.root: {root} is not a folder.")
    return root


def is_url(location: str) -> bool:
    return "://" in location


def _list_folder(root: Path) -> Listing:
    """List the files below `root`. Links are followed, except those that lead back up."""
    files, skipped = [], Counter[str]()
    to_visit = [("", frozenset[str]())]
    while to_visit:
        prefix, above = to_visit.pop()
        real = os.path.realpath(root / prefix)
        if real in above or any(Path(folder).is_relative_to(real) for folder in above):
            skipped["links that lead back up"] += 1
            continue
        try:
            with os.scandir(root / prefix) as entries:
                for entry in entries:
                    if is_system_file(entry.name):
                        continue
                    if not _is_folder(entry):
                        if entry.is_file(follow_symlinks=False) or not Path(entry).exists() or Path(entry).is_file():
                            files.append(prefix + entry.name)  # A broken link is reported when it is read.
                    elif entry.name.startswith("."):
                        skipped["hidden folders"] += 1
                    else:
                        to_visit.append((f"{prefix}{entry.name}/", above | {real}))
        except OSError as error:
            skipped[f"folders that cannot be listed ({error.strerror})"] += 1
    return Listing(root, sorted(files), skipped)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def open_url(url: str) -> IO[bytes]:
    if url.lower().startswith(("http://", "https://")):
        request = urllib.request.Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": "hf_jepa"})
        return cast(IO[bytes], _WholeResponse(urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)))
    return fsspec.open(url).open()


class _WholeResponse(io.IOBase):
    """An HTTP response that raises if the connection drops. Python would read it as a shorter file."""

    def __init__(self, response: Any) -> None:
        self.response = response
        self.length = response.length

    def read(self, size: int = -1) -> bytes:
        block = self.response.read(None if size < 0 else size)
        if size and not block and self.response.length:
            raise ConnectionError(f"the connection was closed {self.response.length:,} bytes early")
        return block

    def close(self) -> None:
        self.response.close()


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code == 429 or error.code >= 500
    return isinstance(error, ConnectionError | TimeoutError | HTTPException)


@tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    stop=tenacity.stop_after_attempt(ATTEMPTS),
    wait=tenacity.wait_exponential(multiplier=0.2),
    reraise=True,
)
def _download(url: str) -> bytes:
    content = bytearray()
    with open_url(url) as file:
        announced = getattr(file, "length", None) or 0
        while max(announced, len(content)) <= MAX_FILE_BYTES and (block := file.read(1 << 20)):
            content += block
    if max(announced, len(content)) > MAX_FILE_BYTES:
        raise UnreadableImage(TOO_LARGE)
    return bytes(content)
