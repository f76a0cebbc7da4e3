"""Keeping a small data set's decoded images in memory, for a run that loads without workers."""

import hashlib
from dataclasses import dataclass, field

from torch import Tensor

from .decoding import is_file
from .image_set import Item
from .reading import ImageReader, as_unreadable
from .streams import Fetched

ENTRY_BYTES = 1000  # that Python needs for a tensor and its key


@dataclass
class MemoryCache:
    """Keeps each image of up to `bytes_per_image`, so that a data set which is far too large takes no memory."""

    bytes_per_image: float = 0
    most_images: int = 1  # A data set that encodes random transforms has endless different files.
    images: dict[object, Tensor] = field(default_factory=dict)

    def read(self, reader: ImageReader, item: Item, where: tuple[float, float]) -> Tensor:
        if self.bytes_per_image < ENTRY_BYTES or reader.reads_a_part:
            return reader.read(item, where)
        with as_unreadable():
            stored = item.fetch()
        key = hashlib.sha256(stored).digest() if isinstance(stored, bytes) else stored
        # Pixels that a data set hands over may come from a random transform.
        if not (is_file(stored) and key in self.images):
            image = reader.read(item._replace(fetch=Fetched(stored)), where)
            fits = len(self.images) < self.most_images and image.nbytes + ENTRY_BYTES <= self.bytes_per_image
            if not (is_file(stored) and fits):
                return image
            self.images[key] = image
        return self.images[key].clone()  # A batch builder may write to it.
