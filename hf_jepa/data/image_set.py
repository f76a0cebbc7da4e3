"""What every source of images looks like to the rest of the package."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..errors import UsageError, first_line
from .decoding import decode

UNLABELLED = -1


@dataclass(frozen=True)
class Labels:
    ids: np.ndarray  # (images,), indices into `names`, or UNLABELLED
    names: Sequence[str]

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> "Labels | None":
        """Number the distinct values in sorted order. None stands for no label."""
        values = list(values)
        distinct = sorted({value for value in values if value is not None})
        if not distinct:
            return None
        number = {value: index for index, value in enumerate(distinct)}
        ids = np.array([number.get(value, UNLABELLED) for value in values], dtype=np.int64)
        return cls(ids, [str(value) for value in distinct])


class ImageSet(ABC):
    """Images that can be read in any order. Instances are pickled for loader workers."""

    labels: Labels | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, index: int) -> Any:
        """The image as it is stored: anything that `decode` takes."""

    def id(self, index: int) -> str | int:
        """How the user knows this image: its path below the source, or its row number."""
        return index

    def fingerprint(self) -> str:
        """Changes with the images' number, ids or labels, but not when they move to another disk."""
        digest = hashlib.sha256(repr([self.id(index) for index in range(len(self))]).encode())
        if self.labels:
            digest.update(self.labels.ids.astype("<i8").tobytes())
        return digest.hexdigest()

    def read(self, index: int) -> Tensor:
        """The image as (channels, height, width)."""
        try:
            return decode(self.fetch(index))
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot read the image {self.id(index)}: {first_line(error)}") from error


@dataclass
class Source:
    """What was found at one place."""

    splits: dict[str, ImageSet]
    public_name: str  # for the model card, so never a local path
    hub_id: str | None = None
    skipped: Counter[str] = field(default_factory=Counter)  # files by reason
