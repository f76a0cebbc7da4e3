"""The kNN score that a run keeps an eye on."""

from collections.abc import Callable

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch import Tensor

from ..data.draws import Purpose, generator
from ..data.image_set import UNLABELLED, ImageSet
from ..data.settings import DataSettings
from ..data.transforms import evaluation_view
from ..errors import UsageError
from .knn import knn_accuracy

Embed = Callable[[Tensor], Tensor]  # (batch, channels, size, size) images to (batch, features)

QUERY_SHARE = 0.2  # of the labelled training images, when there are no others to classify


class KnnMonitor:
    """A fixed bank and fixed queries, decoded once and shared out among the processes."""

    def __init__(self, train: ImageSet, held_out: ImageSet | None, settings: DataSettings, image_size: int) -> None:
        assert train.labels is not None
        bank = _labelled_rows(train)
        if held_out is not None and len(queries := _labelled_rows(held_out)):
            self.origin = "held-out images"
        else:
            queries, bank = np.split(bank, [max(1, min(settings.knn_query_size, int(QUERY_SHARE * len(bank))))])
            held_out, self.origin = train, "other training images"
        bank, queries = bank[: settings.knn_bank_size], queries[: settings.knn_query_size]

        # Classes are matched by name, because two sources may number them differently.
        assert held_out.labels is not None
        number = {name: index for index, name in enumerate(train.labels.names)}
        self.bank_labels = torch.tensor([number[train.labels.names[i]] for i in train.labels.ids[bank]])
        self.query_labels = torch.tensor(
            [number.get(held_out.labels.names[i], -1) for i in held_out.labels.ids[queries]]
        )
        if (self.query_labels < 0).all():
            raise UsageError(
                f"The evaluation images share no class with the training images: they have {held_out.labels.names[0]!r}"
                f" and so on, in place of {train.labels.names[0]!r} and so on."
            )

        rows = [(train, int(row)) for row in bank] + [(held_out, int(row)) for row in queries]
        with PartialState().split_between_processes(rows) as own_rows:
            # Cloned, or each view would keep its whole image alive.
            self.views = [evaluation_view(images.read(row), image_size).clone() for images, row in own_rows]

    @staticmethod
    def can_score(train: ImageSet) -> bool:
        return train.labels is not None and len(np.unique(train.labels.ids[train.labels.ids != UNLABELLED])) > 1

    def describe(self) -> str:
        return f"kNN of {len(self.query_labels):,} {self.origin} against {len(self.bank_labels):,} training images"

    @torch.no_grad()
    def score(self, embed: Embed, batch_size: int) -> float:
        """Every process must call this."""
        starts = range(0, len(self.views), batch_size)
        own = [embed(torch.stack(self.views[start : start + batch_size])).float().cpu().numpy() for start in starts]
        features = torch.from_numpy(np.concatenate(gather_object(own)))
        bank, queries = features.split([len(self.bank_labels), len(self.query_labels)])
        return knn_accuracy(bank, self.bank_labels, queries, self.query_labels)


def _labelled_rows(images: ImageSet) -> np.ndarray:
    """Shuffled, but not by the run's seed, so that scores of different runs can be compared."""
    if images.labels is None:
        return np.array([], dtype=np.int64)
    return generator(0, Purpose.SUBSET).permutation(np.flatnonzero(images.labels.ids != UNLABELLED))
