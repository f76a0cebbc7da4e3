"""Images in a folder: flat, or with one folder per class."""

import os
from collections import Counter
from pathlib import Path

from .decoding import IMAGE_SUFFIXES
from .image_set import ImageSet, Labels, Source


class FileImages(ImageSet):
    def __init__(self, root: Path, files: list[str], labels: Labels | None) -> None:
        self.root = root
        self.files = files
        self.labels = labels

    def __len__(self) -> int:
        return len(self.files)

    def fetch(self, index: int) -> Path:
        return self.root / self.files[index]

    def id(self, index: int) -> str:
        return self.files[index]


def open_folder(root: Path) -> Source | None:
    """None when the folder holds no images."""
    files = []
    skipped = Counter[str]()
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for path in (Path(folder, name) for name in names if not name.startswith(".")):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                files.append(path.relative_to(root).as_posix())
            else:
                skipped["not an image"] += 1
    if not files:
        return None
    files.sort()
    labels = Labels.from_values(file.partition("/")[0] if "/" in file else None for file in files)
    return Source({"train": FileImages(root, files, labels)}, "a local image folder", skipped=skipped)
