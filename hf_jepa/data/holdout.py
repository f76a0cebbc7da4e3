"""Holding out some of the training images for evaluation."""

import numpy as np

from ..common.errors import UsageError
from .image_set import UNLABELLED, ImageSet, Subset
from .rng import Purpose, generator
from .settings import DataSettings


def check_grouping(settings: DataSettings) -> None:
    if settings.group_column and not settings.holdout:
        raise UsageError("data.group_column has no effect without data.holdout.")


def held_out_rows(images: ImageSet, settings: DataSettings) -> np.ndarray:
    """A boolean mask of the held-out images: whole groups, in a seeded order, as near to `data.holdout` as possible."""
    groups = np.arange(len(images))
    if settings.group_column:
        if images.groups is None:
            raise UsageError(f"data.group_column: the data has no column {settings.group_column!r} with values in it.")
        groups = images.groups.ids
        if len(missing := np.flatnonzero(groups == UNLABELLED)):
            raise UsageError(f"data.group_column: {images.id(int(missing[0]))} has no {settings.group_column}.")
    distinct, sizes = np.unique(groups, return_counts=True)
    if len(distinct) < 2:
        raise UsageError("data.holdout needs at least two images, or two groups, to divide.")
    order = generator(settings.holdout_seed, Purpose.HOLDOUT).permutation(len(distinct))
    taken = 1 + np.abs(sizes[order].cumsum()[:-1] - settings.holdout * len(images)).argmin()
    return np.isin(groups, distinct[order[:taken]])


def divided(images: ImageSet, is_held_out: np.ndarray) -> tuple[ImageSet, ImageSet]:
    """Split `images` into the training set and the held-out set."""
    return Subset(images, np.flatnonzero(~is_held_out)), Subset(images, np.flatnonzero(is_held_out))
