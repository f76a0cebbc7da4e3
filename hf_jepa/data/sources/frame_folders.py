"""Grouping files into videos for a video model, where a folder of images counts as one video."""

from collections import Counter
from functools import partial
from typing import Any

from ..formats import has_image_suffix
from ..image_set import ImageSet, Subset
from ..settings import DataSettings
from ..video.frames import Frames, in_natural_order


class GatheredVideos(Subset):
    """Videos that are each made of one or more files. Each takes the label and group of its first file."""

    def __init__(self, files: ImageSet, members: dict[str, list[int]]) -> None:
        super().__init__(files, [rows[0] for rows in members.values()])
        self.names, self.members = list(members), list(members.values())

    def fetch(self, index: int) -> Any:
        rows = sorted(self.members[index], key=lambda row: in_natural_order(str(self.whole.id(row))))
        return Frames([partial(self.whole.fetch, row) for row in rows]) if len(rows) > 1 else super().fetch(index)

    def id(self, index: int) -> str:
        return self.names[index]

    def rows_by_file(self) -> dict[str, int]:
        return {str(self.whole.id(file)): row for row, files in enumerate(self.members) for file in files}


def gather_frames(
    files: ImageSet, names: list[str], settings: DataSettings, skipped: Counter[str]
) -> tuple[ImageSet, list[str]]:
    """Group the files into samples, and return them with their names. For an image model, each file is a sample."""
    if not (settings.is_video and settings.frame_folders):
        return files, names
    members: dict[str, list[int]] = {}
    frames: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        if has_image_suffix(name) and not name.lower().endswith(".gif"):
            frames.setdefault(name.rpartition("/")[0], []).append(row)
        else:
            members[name] = [row]
    for name in [name for name in members if name.lower().endswith(".gif")]:
        if len(frames.get(name.rpartition("/")[0], ())) > 1:
            del members[name]
            skipped["GIFs among a video's frames"] += 1

    folders = {name.rpartition("/")[0] for name in (*members, *filter(None, frames))}
    not_leaves = {"/".join(folder.split("/")[:depth]) for folder in folders for depth in range(folder.count("/") + 2)}
    for folder, rows in frames.items():
        if folder in not_leaves:
            skipped["images beside videos or folders of frames"] += len(rows)
        else:
            members[folder or (names[rows[0]] if len(rows) == 1 else ".")] = rows
    videos = GatheredVideos(files, dict(sorted(members.items())))
    return videos, videos.names
