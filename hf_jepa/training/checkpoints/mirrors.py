"""Mirrors: copies of checkpoints in a second place, for machines whose disk does not persist."""

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import fsspec
import tenacity

from ...common.errors import UsageError, first_line
from .files import MANIFEST_FILE, step_of


class Mirror(Protocol):
    """Storage for checkpoint folders, by name. `names` lists only those that are complete."""

    address: str
    keeps_all: bool
    may_hold_paths: bool

    def names(self) -> list[str]: ...

    def upload(self, folder: Path, files: Sequence[str]) -> None:
        """Upload `files` from `folder`. The last of them marks the folder as complete."""

    def download(self, name: str, folder: Path, only: str | None = None) -> None: ...

    def delete(self, name: str) -> None: ...

    def set_aside(self, name: str) -> None:
        """Take a folder out of use without losing it."""


def mirrored_steps(mirror: Mirror) -> list[int]:
    try:
        return sorted(step for step in map(step_of, mirror.names()) if step is not None)
    except Exception as error:  # Taking this for an empty mirror would restart the run.
        raise UsageError(f"Cannot list the checkpoints in {mirror.address}: {first_line(error)}") from error


class UrlMirror:
    """A mirror on any file system that fsspec knows: `s3://`, `gs://`, or another disk."""

    keeps_all = False
    may_hold_paths = True

    def __init__(self, url: str) -> None:
        self.address = url
        try:
            self.files, root = fsspec.url_to_fs(url, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise UsageError(f"Cannot use {url}: {first_line(error)}") from error
        self.root = root.rstrip("/")

    def check_usable(self, run_folder: Path) -> None:
        if "file" in self.files.protocol and Path(self.root).resolve() == run_folder.resolve():
            raise UsageError("mirror_url must not be the output_dir itself.")
        try:
            self.files.makedirs(self.root, exist_ok=True)
            self.files.pipe_file(probe := f"{self.root}/.write-test", b"")
            self.files.rm_file(probe)
        except Exception as error:  # Each file system has errors of its own.
            raise UsageError(f"mirror_url: cannot write to {self.address}: {first_line(error)}") from error

    def names(self) -> list[str]:
        folders = self._list(self.root)
        return [name for name in folders if step_of(name) is not None and self.files.exists(self._manifest(name))]

    @tenacity.retry(stop=tenacity.stop_after_attempt(4), wait=tenacity.wait_exponential(), reraise=True)
    def upload(self, folder: Path, files: Sequence[str]) -> None:
        self.delete(folder.name)
        self.files.makedirs(f"{self.root}/{folder.name}", exist_ok=True)
        for file in files:
            self.files.put_file(str(folder / file), f"{self.root}/{folder.name}/{file}")

    def download(self, name: str, folder: Path, only: str | None = None) -> None:
        for file in [only] if only else self._list(f"{self.root}/{name}"):
            self.files.get_file(f"{self.root}/{name}/{file}", str(folder / file))

    def delete(self, name: str) -> None:
        if self.files.exists(self._manifest(name)):
            self.files.rm_file(self._manifest(name))
        if self.files.exists(f"{self.root}/{name}"):
            self.files.rm(f"{self.root}/{name}", recursive=True)

    def set_aside(self, name: str) -> None:
        self.files.mv(f"{self.root}/{name}", f"{self.root}/{name}.unused-{uuid.uuid4().hex[:8]}", recursive=True)

    def _manifest(self, name: str) -> str:
        return f"{self.root}/{name}/{MANIFEST_FILE}"

    def _list(self, folder: str) -> list[str]:
        paths = self.files.ls(folder, detail=False) if self.files.exists(folder) else []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]
