"""A short trial of a pretrained encoder on a run's images: how well it tells them apart, and how fast it runs."""

import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..common.errors import NotFinite
from ..data.formats import UnreadableImage
from ..data.reading import ImageReader
from ..data.settings import DataSettings
from ..data.table import SampleTable
from ..data.transforms import Normalize
from ..data.video.reading import reader_for
from ..pretrained.encoder import features_of
from ..pretrained.parent import Parent
from .features.eval_subset import sample_items

MIN_IMAGES, MAX_IMAGES, IMAGES_AT_ONCE = 24, 64, 8
# Satellite tiles, clothes, street scenes and machine parts lay well on one side of both, and photographs on the other.
LOWEST_SAFE_UNIFORMITY, MOST_SAFE_DIRECTIONS = -2.7, 33
# Samples of satellite and aerial pictures lay below this, and those of clothes and photographs well above it.
MOST_AGREEMENT_WITHOUT_UP = 0.06


class Spread(NamedTuple):
    """How widely features are spread. An encoder spreads the images that it knows well, and bunches up the others."""

    uniformity: float  # from 0, where all features are the same, to about -4, where they fill the sphere
    directions: float  # how many directions the centred features use in effect: their participation ratio

    @classmethod
    def of(cls, features: Tensor) -> "Spread":
        if len(features) < 2:
            return cls(0.0, 0.0)
        features = features.double()  # which no autocast lowers
        distances, centred = (
            torch.pdist(F.normalize(each)).square() for each in (features, features - features.mean(0))
        )
        uniformity, directions = distances.mul(-2).exp().mean().log(), 1 / (1 - centred / 2).square().mean()
        return cls(round(float(uniformity), 2), round(min(float(directions), features.shape[1]), 1))

    @property
    def is_risky(self) -> bool:
        """Whether adapting is more likely to harm the features than to help."""
        return self.uniformity < LOWEST_SAFE_UNIFORMITY or self.directions > MOST_SAFE_DIRECTIONS

    def describe(self) -> str:
        return f"uniformity {self.uniformity:.1f}, {self.directions:.0f} directions"


class ParentTrial(NamedTuple):
    """What the rules of a run can know of its parent."""

    spread: Spread
    passes_per_second: float  # of one token through one block, on all processes together
    image_size: int  # the parent's own
    channels: int
    have_no_up: bool = False  # whether the images could as well lie on their sides, as those taken from above could

    @classmethod
    @torch.no_grad()
    def run(
        cls,
        parent: Parent,
        images: SampleTable,
        data: DataSettings,
        num_frames: int,
        device: torch.device,
        processes: int,
        seconds: float,
    ) -> "ParentTrial":
        """Encode a few images at the parent's resolution, and stop early once that has taken `seconds`."""
        backbone, size = parent.backbone, parent.image_size
        # An image model is tried on the middle frames of videos.
        frames = num_frames if backbone.is_video else 1
        reader = reader_for(data.model_copy(update={"shrink_to": 2 * size}), size, frames, stretches=True)
        at_once = 1 if backbone.is_video else IMAGES_AT_ONCE
        reader.settings.resize_like(parent.resizing)
        normalize, started = Normalize(data.image_mean, data.image_std), time.monotonic()
        items, features, fastest = sample_items(images, MAX_IMAGES, labelled=False), list[Tensor](), math.inf
        backbone.model.to(device).eval()
        turned: dict[int, list[Tensor]] = {1: [], 2: []}  # by the number of right angles
        for first in range(0, len(items), at_once):
            if len(features) >= MIN_IMAGES and time.monotonic() - started > seconds:
                break
            if views := _readable_views(items[first : first + at_once], reader):
                before = time.monotonic()
                pixel_values = normalize(torch.stack(views)).to(device)
                features += features_of(None, backbone, pixel_values, backbone.own_pooling).cpu()
                fastest = min(fastest, (time.monotonic() - before) / len(views))
                for turns, own in turned.items():
                    if len(own) < MIN_IMAGES and not data.is_video:
                        own += features_of(
                            None, backbone, pixel_values.rot90(turns, (2, 3)), backbone.own_pooling
                        ).cpu()
        backbone.model.cpu()
        stacked = torch.stack(features) if features else torch.zeros(0, 1)
        if not stacked.isfinite().all():
            raise NotFinite(f"The features of {parent.name} are not finite. Look for huge values in the images.")
        passes = ((size // backbone.stride) ** 2 + 1) * len(backbone.blocks())
        passes *= frames // getattr(backbone.model.config, "tubelet_size", 1)
        speed = processes * passes / fastest if features else math.inf
        have_no_up = all(_turn_changes_nothing(features, own) for own in turned.values())
        return cls(Spread.of(stacked), speed, size, data.num_channels, have_no_up)


def _turn_changes_nothing(upright: list[Tensor], turned: list[Tensor]) -> bool:
    """If images have an up, a turn moves all their features the same way. Otherwise each moves its own way."""
    if len(turned) < MIN_IMAGES:
        return False
    before, after = (F.normalize(torch.stack(each).double()) for each in (upright[: len(turned)], turned))
    moves = F.normalize(after - before)
    return float((1 - torch.pdist(moves).square() / 2).mean()) < MOST_AGREEMENT_WITHOUT_UP


def _readable_views(items: list[Any], reader: ImageReader) -> list[Tensor]:
    views = []
    for item in items:
        try:
            views.append(reader.read_view(item))
        except UnreadableImage:  # The survey and the training loop report it.
            continue
    return views
