"""Reading whole images one at a time, since their shapes differ."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from ...common.console import progress_bar
from ...data.copies import thumbnail
from ...data.formats import UnreadableFiles, UnreadableImage
from ...data.reading import ImageReader, TrainedReader
from ...data.table import Item, SampleTable


class WholeImages:
    """Reads as `reader` does, but neither cuts a window from an image nor shrinks it. `count` is that of all images."""

    def __init__(self, reader: ImageReader, count: int, is_quiet: bool = False) -> None:
        self.settings = reader.settings.model_copy(update={"native_crop": False, "shrink_to": 0})
        self.reader = (TrainedReader if isinstance(reader, TrainedReader) else ImageReader)(self.settings)
        self.unreadable, self.count, self.is_quiet = UnreadableFiles(self.settings.max_unreadable), count, is_quiet

    def __call__(self, items: list[Item], title: str) -> Iterator[tuple[Item, Tensor]]:
        """Yield the readable `items` with their pixels, and note the others."""
        for item in progress_bar(items, desc=title, unit=" images", disable=self.is_quiet):
            try:
                image = self.reader.read(item)
            except UnreadableImage as error:
                self.unreadable.reasons[item.name] = str(error)
                self.unreadable.check(self.count)
            else:
                yield item, image
        if all(item.name in self.unreadable.reasons for item in items):
            raise self.unreadable.error("Too few of the images can be read")

    def thumbnails(self, items: list[Item]) -> tuple[SampleTable, np.ndarray]:
        """The readable `items`, without their labels, and the thumbnails that show their near copies."""
        read = [(item._replace(label=None), thumbnail(image)) for item, image in self(items, "Looking for copies")]
        return SampleTable.of(item for item, _ in read), np.array([picture.numpy() for _, picture in read])
