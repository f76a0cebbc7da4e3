"""Estimating a run's whitening from a sample of its training images, which is chosen without labels."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data.formats import UnreadableFiles, UnreadableImage
from ..data.reading import ImageReader
from ..data.rng import Purpose, generator
from ..data.table import SampleTable
from ..data.transforms import Normalize
from ..models.encoder import Embeddings
from ..models.whitening import patch_whitener, unscaled_features, with_white_features

MIN_IMAGES, IMAGES_PER_CHANNEL = 1024, 4
MAX_PATCHES = 32_768
IMAGES_AT_ONCE = 32
MAX_CLIPS = 64


class WhiteningSample:
    """The images from which whitening is estimated. They are the same on every process, and decoded on first use."""

    def __init__(self, images: SampleTable, reader: ImageReader, width: int) -> None:
        self.wanted = max(MIN_IMAGES, IMAGES_PER_CHANNEL * width)
        if reader.settings.is_video:  # Only patches are whitened, and a clip has many.
            self.wanted = MAX_CLIPS
        self.images, self.reader = images, reader
        self.normalize = Normalize(reader.settings.image_mean, reader.settings.image_std)
        self._views: list[Tensor] = []

    def whiten_patches(self, objective: nn.Module) -> None:
        """Estimate the patch whitening, and set it in the objective's encoder and in its EMA copy."""
        embeddings: list[Any] = [part for part in objective.modules() if isinstance(part, Embeddings)]
        cells = embeddings[0].position_embeddings.shape[1]
        views = torch.stack(self.views()[: max(1, MAX_PATCHES // cells)]).flatten(0, -4)
        whitener = patch_whitener(embeddings[0].patches_of(self.normalize(views)).flatten(0, 2))
        for each in embeddings:
            each.whitener.copy_(whitener)

    @torch.no_grad()
    def with_white_features(self, encoder: Any) -> Any:
        views = self.views()
        batches = (torch.stack(views[start : start + IMAGES_AT_ONCE]) for start in range(0, len(views), IMAGES_AT_ONCE))
        features = torch.cat(
            [unscaled_features(encoder, self.normalize(batch).to(encoder.device)) for batch in batches]
        )
        return (
            with_white_features(encoder, features) if features.isfinite().all() else encoder
        )  # Evaluation reports it.

    def views(self) -> list[Tensor]:
        if not self._views:
            unreadable = UnreadableFiles(0)
            for row in generator(0, Purpose.SUBSET).permutation(len(self.images)):
                item = self.images.item(int(row))
                try:
                    self._views.append(self.reader.read_view(item))
                except UnreadableImage as error:  # The training loop reports it.
                    unreadable.reasons[item.name] = str(error)
                if len(self._views) == self.wanted:
                    break
            if not self._views:
                raise unreadable.error("None of the images can be read")
        return self._views
