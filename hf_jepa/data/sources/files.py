"""Images that are files, on a disk or at a URL."""

import io
import unicodedata
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import quote

import fsspec
import tenacity

from ...common.errors import UsageError
from ..formats import MAX_FILE_BYTES, TOO_LARGE, VIDEO_SUFFIXES, UnreadableImage
from ..image_set import ImageSet
from ..settings import DataSettings

TIMEOUT_SECONDS = 30
ATTEMPTS = 3


class FileImages(ImageSet):
    def __init__(self, root: Path, files: list[str]) -> None:
        self.root = root
        self.files = files
        self.paths = files  # as they are on disk, which a list may spell otherwise

    def __len__(self) -> int:
        return len(self.files)

    def fetch(self, index: int) -> Path | bytes:
        return fetch_file(self.paths[index], self.root)

    def id(self, index: int) -> str:
        return self.files[index]

    def file(self, index: int) -> str:
        path = self.paths[index]
        return path if is_url(path) or path.startswith("/") else f"{self.root}/{path}"


class FileVideos(FileImages):
    def fetch(self, index: int) -> Path | bytes:
        return fetch_video(self.paths[index], self.root)


def files_root(settings: DataSettings, table_folder: Path) -> Path:
    if not settings.root:
        return table_folder
    if not (root := Path(settings.root).expanduser()).is_dir():
        raise UsageError(f"data.root: {root} is not a folder.")
    return root


def fetch_video(location: str, root: Path) -> Path | bytes:
    """Find or download a video. Video suffixes are tried too, because tables often give only an id."""
    found = fetch_file(location, root)
    if isinstance(found, bytes) or found.exists():
        return found
    names = (f"{location}{spelling}" for suffix in VIDEO_SUFFIXES for spelling in (suffix, suffix.upper()))
    return next((path for name in names if isinstance(path := fetch_file(name, root), Path) and path.exists()), found)


def is_url(location: str) -> bool:
    return "://" in location


def fetch_file(location: str, root: Path) -> Path | bytes:
    if is_url(location):
        return _download(location)
    if location.isascii():
        return root / location
    # macOS stores accents apart from their letters, and most editors save them joined.
    spellings = [location, *(unicodedata.normalize(form, location) for form in ("NFC", "NFD"))]
    return next((root / name for name in spellings if (root / name).exists()), root / location)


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
