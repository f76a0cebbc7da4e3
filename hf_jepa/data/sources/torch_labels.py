"""Looking through torch's `Subset` and `ConcatDataset` to the classes and files of the data sets inside."""

from bisect import bisect_right
from collections.abc import Callable, Sized
from typing import Any, cast

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..image_set import Labels, label_name

ITEMS_COMPARED = 8


def declared_labels(dataset: Any, label_of_item: Callable[[int], str | None]) -> Labels | None:
    """The labels of a wrapper, by the names in the `classes` of the sets inside it. None if they do not declare any.

    The items' numbers will not do, because two sets that have different classes number them differently.
    """
    if not isinstance(dataset, Subset | ConcatDataset) or not len(dataset):
        return None
    targets: list[tuple[int, str]] = []
    for row in range(len(dataset)):
        inner, index = _innermost(dataset, row)
        try:
            number = _class_number(inner.targets[index])
            targets.append((number, label_name(inner.classes[number] if hasattr(inner, "classes") else number) or ""))
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
    compared = range(0, len(dataset), 1 + len(dataset) // ITEMS_COMPARED)
    if any(label_of_item(row) not in (None, str(targets[row][0])) for row in compared):
        return None  # The items have been given other labels, as by a `target_transform`.
    names = list(dict.fromkeys(name for _, name in sorted(set(targets))))
    id_of = {name: index for index, name in enumerate(names)}
    return Labels(np.array([id_of[name] for _, name in targets], dtype=np.int64), names, are_declared=True)


def file_of(dataset: Any, index: int) -> Any:
    """The path of an item of an `ImageFolder` or the like, or None."""
    inner, index = _innermost(dataset, index)
    samples = getattr(inner, "samples", None)
    return (
        samples[index][0]
        if isinstance(samples, list) and isinstance(samples[0], tuple) and len(samples) == len(inner)
        else None
    )


def _class_number(target: Any) -> int:
    if int(target) != target or target < 0:
        raise ValueError(f"{target} is not the number of a class")
    return int(target)


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    if isinstance(dataset, Subset):
        return _innermost(dataset.dataset, int(dataset.indices[index]) % len(cast(Sized, dataset.dataset)))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _innermost(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    return dataset, index
