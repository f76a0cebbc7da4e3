"""Listing the files below a folder."""

import os
from collections import Counter
from pathlib import Path

from ..formats import HEADER_BYTES, has_media_suffix, is_media
from .splits import IN_HIDDEN_FOLDERS, is_system_file


def list_files(root: Path, skipped: Counter[str]) -> list[str]:
    """List the files below `root` as sorted relative paths. Links are followed, except those that lead back up."""
    files = []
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
                        skipped[IN_HIDDEN_FOLDERS] += 1
                    else:
                        to_visit.append((f"{prefix}{entry.name}/", above | {real}))
        except OSError as error:
            skipped[f"folders that cannot be listed ({error.strerror})"] += 1
    return sorted(files)


def is_media_file(root: Path, name: str, videos_too: bool) -> bool:
    if has_media_suffix(name, videos_too):
        return True
    try:
        with (root / name).open("rb") as file:
            return is_media(file.read(HEADER_BYTES), videos_too)
    except OSError:
        return False


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
