"""Checkpoints kept in a model repository, one commit each."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from .client import with_retries


class HubMirror:
    may_hold_paths = False

    def __init__(self, repo_id: str, keeps_all: bool) -> None:
        self.address = repo_id
        self.keeps_all = keeps_all
        self.api = HfApi()

    def names(self) -> list[str]:
        return sorted({file.partition("/")[0] for file in self._files() if "/" in file})

    def upload(self, folder: Path, files: Sequence[str]) -> None:
        def commit() -> None:
            uploads = [CommitOperationAdd(f"{folder.name}/{file}", folder / file) for file in files]
            self.api.create_commit(self.address, uploads, commit_message=f"Save {folder.name}")

        with_retries(commit)

    def download(self, name: str, folder: Path, only: str | None = None) -> None:
        for file in self._files():
            if file.rpartition("/")[0] == name and only in (None, Path(file).name):
                self._download(file, folder / Path(file).name)

    def delete(self, name: str) -> None:
        removal = [CommitOperationDelete(f"{name}/", is_folder=True)]
        with_retries(lambda: self.api.create_commit(self.address, removal, commit_message=f"Rotate {name} out"))

    def set_aside(self, name: str) -> None:
        self.delete(name)  # The repository's history keeps it.

    def _download(self, file: str, path: Path) -> None:
        # Beside its destination, so that it is neither copied nor left in the user's cache.
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:
            Path(with_retries(lambda: self.api.hf_hub_download(self.address, file, local_dir=staging))).rename(path)

    def _files(self) -> list[str]:
        try:
            return with_retries(lambda: self.api.list_repo_files(self.address))
        except RepositoryNotFoundError:
            return []
