"""How many samples and classes a run is scored on, so that scoring fits its memory and its time."""

import math
from collections.abc import Sequence

import numpy as np

from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.table import SampleTable
from ...data.targets import Targets
from ...data.video.reading import ClipReader
from .labelled_features import FOLDS

MAX_CLIP_BYTES = 2 * 2**30
MIN_CLASSES, MIN_PER_CLASS = 100, 3  # in a bank that is too small for all classes
MIN_BANK_SIZE = MIN_CLASSES * MIN_PER_CLASS
PIXEL_VALUES = 3 * 32 * 32
SECONDS_PER_PRODUCT = 1e-8  # of a sample, a feature and a class, over a whole fit: 600 operations at 60 GFLOP/s


def subset_sizes(reader: ImageReader) -> tuple[int, int]:
    """Return the sizes of the kNN bank and query set. For video, the defaults shrink until the clips fit in memory."""
    settings = reader.settings
    sizes = settings.knn_bank_size, settings.knn_query_size
    if not isinstance(reader, ClipReader) or settings.changed(("knn_bank_size", "knn_query_size")):
        return sizes
    share = min(1, MAX_CLIP_BYTES / (sum(sizes) * reader.num_frames * 3 * reader.image_size**2))
    return math.ceil(share * sizes[0]), math.ceil(share * sizes[1])


def probe_seconds(samples: int, classes: int, is_cross_validated: bool = False) -> float:
    """Estimate a CPU's time for the linear probe on raw pixels, which is the costliest part of scoring."""
    width = FOLDS * min(samples, PIXEL_VALUES) if is_cross_validated else PIXEL_VALUES
    return samples * width * classes * SECONDS_PER_PRODUCT


def affordable_bank_size(train: SampleTable, targets: Targets, bank_size: int, seconds: float) -> int:
    """Halve `bank_size` until the probes can be fitted in about `seconds`, or no further halving makes sense."""
    labelled = len(train.labelled_rows())
    while bank_size > MIN_BANK_SIZE:
        outputs = classes_to_score(train, bank_size) if targets.label_type == "multiclass" else targets.names
        if probe_seconds(min(bank_size, labelled), len(outputs)) <= seconds:
            break
        bank_size = max(MIN_BANK_SIZE, bank_size // 2)
    return bank_size


def classes_to_score(train: SampleTable, bank_size: int) -> list[str]:
    """All classes, or a seeded choice of them if the bank would hold too few samples of each to vote."""
    names = sorted(train.class_names())
    chosen = generator(0, Purpose.SUBSET).permutation(len(names))[: max(MIN_CLASSES, bank_size // MIN_PER_CLASS)]
    return [names[number] for number in sorted(chosen)]


def only_classes(images: SampleTable, classes: Sequence[str]) -> SampleTable:
    """The samples of these classes, or all samples if there is none."""
    wanted, labels = set(classes), images.labels
    if labels is None:
        return images
    rows = np.flatnonzero(np.isin(labels.ids, [number for number, name in enumerate(labels.names) if name in wanted]))
    return images.take(rows) if len(rows) else images
