"""The kNN score that a run keeps an eye on."""

from collections.abc import Callable

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from ..data.draws import Purpose, generator
from ..data.formats import UnreadableImage
from ..data.image_set import UNLABELLED, ImageSet, Item
from ..data.reading import ImageReader
from ..data.transforms import evaluation_view
from ..data.unreadable import UnreadableFiles
from ..errors import JepaError, UsageError
from .knn import knn_accuracy

Embed = Callable[[Tensor], Tensor]  # (batch, channels, size, size) images to (batch, features)

QUERY_SHARE = 0.2  # of the labelled training images, when there are no others to classify


class KnnMonitor:
    """A fixed bank and fixed queries, decoded once and shared out among the processes."""

    def __init__(self, train: ImageSet, held_out: ImageSet | None, reader: ImageReader) -> None:
        bank_size, query_size = reader.settings.knn_bank_size, reader.settings.knn_query_size
        given = _labelled_items(held_out, query_size) if held_out else []
        queries, query_views, self.unreadable_held_out = _read(given, reader)
        bank, bank_views, self.unreadable = _read(
            _labelled_items(train, bank_size + (0 if given else query_size)), reader
        )
        self.views = (bank_views, query_views)
        self.origin = "held-out images" if given else "other training images"
        if not given:
            cut = max(0, len(bank) - max(1, len(bank) - bank_size, min(query_size, int(QUERY_SHARE * len(bank)))))
            bank, queries = bank[:cut], bank[cut:]
        if not bank or not queries:
            failures = UnreadableFiles(0, self.unreadable_held_out or self.unreadable)
            raise failures.error("Too few of the labelled images can be read to score on")

        # Classes are matched by name, because two sources may number them differently.
        assert train.labels is not None
        number: dict[str | None, int] = {name: index for index, name in enumerate(train.labels.names)}
        self.bank_labels, self.query_labels = (
            torch.tensor([number.get(item.label, -1) for item in items]) for items in (bank, queries)
        )
        if (self.query_labels < 0).all():
            raise UsageError(
                f"The evaluation images share no class with the training images: they have {queries[0].label!r} "
                f"and so on, in place of {bank[0].label!r} and so on."
            )

    @staticmethod
    def can_score(train: ImageSet) -> bool:
        return train.labels is not None and len(np.unique(train.labels.ids[train.labels.ids != UNLABELLED])) > 1

    def describe(self) -> str:
        return f"kNN of {len(self.query_labels):,} {self.origin} against {len(self.bank_labels):,} training images"

    @torch.no_grad()
    def score(self, embed: Embed, batch_size: int) -> float:
        """Every process must call this."""
        features = torch.from_numpy(
            np.concatenate([part for views in self.views for part in _features(views, embed, batch_size)])
        )
        if not features.isfinite().all():
            raise JepaError("Training diverged: the encoder's features are not finite. Try a lower --learning_rate.")
        bank, queries = features.split([len(self.bank_labels), len(self.query_labels)])
        return knn_accuracy(bank, self.bank_labels, queries, self.query_labels)


def _read(items: list[Item], reader: ImageReader) -> tuple[list[Item], list[Tensor], dict[str, str]]:
    """The readable items, this process's share of their views, and what was wrong with the others."""
    views, failures = [], []
    with PartialState().split_between_processes(items) as own_items:
        for item in own_items:
            try:
                # Cloned, or each view would keep its whole image alive.
                views.append(evaluation_view(reader.read(item), reader.image_size).clone())
            except UnreadableImage as error:
                failures.append((str(item.id), str(error)))
    failed = dict(gather_object(failures))
    return [item for item in items if str(item.id) not in failed], views, failed


def _features(views: list[Tensor], embed: Embed, batch_size: int) -> list[np.ndarray]:
    """The batches of all processes, in order."""
    starts = range(0, len(views), batch_size)
    own = [embed(torch.stack(views[start : start + batch_size])).float().cpu().numpy() for start in starts]
    return gather_object(own)


def _labelled_items(images: ImageSet, most: int) -> list[Item]:
    """Shuffled, but not by the run's seed, so that scores of different runs can be compared."""
    if images.labels is None:
        return []
    rows = generator(0, Purpose.SUBSET).permutation(np.flatnonzero(images.labels.ids != UNLABELLED))
    return [images.item(int(row)) for row in rows[:most]]
