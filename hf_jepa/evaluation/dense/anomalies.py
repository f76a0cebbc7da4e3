"""Anomaly scores without training: how far each patch is from the nearest patch of a good image."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

from ...data.rng import Purpose, generator
from ..features.representatives import nearest_similarity

CELLS, CLIP_CELLS = 32, 16  # along the side of a square image, and of a video's frames
MAX_PATCHES = 25_000
MAX_HELD_OUT = 100
ONE_IN = 200  # An image's score is the mean of the farthest one in so many of its patches.
FALSE_ALARMS = 0.05  # the share of good images that the threshold lets exceed it
MAP_PIXELS, BLUR = 7, 2.0  # A map is drawn with so many pixels for each patch, and blurred by so many.
BINS = 2**16  # of the pixels' scores


class PatchBank:
    """Patches of good images. A good image is never compared with the patches of its own group."""

    def __init__(self, images: int) -> None:
        """`images` is the number that will be added."""
        self.quota, self.random = max(2, MAX_PATCHES // images), generator(0, Purpose.SUBSET)
        self.patches = torch.empty(0)
        self.group_of: dict[bytes, int] = {}
        self.held_out: dict[int, Tensor] = {}  # the first image of each group
        self.groups = torch.empty(0, dtype=torch.int64)  # of the patches

    def add(self, grid: Tensor, key: bytes, group: int) -> None:
        """Keep the patches of `grid` (rows, columns, width). Of too many, half are random and half the most novel."""
        if key in self.group_of:
            return
        if len(self.held_out) < MAX_HELD_OUT:
            self.held_out.setdefault(group, grid.clone())  # without the rest of its batch
        patches = F.normalize(grid.flatten(0, 1), dim=1)
        if len(patches) > self.quota:
            order = torch.from_numpy(self.random.permutation(len(patches))).to(grid.device)
            rest = order[self.quota // 2 :]
            novel = rest[self.distances(patches[rest]).argsort(descending=True, stable=True)]
            patches = patches[torch.cat([order[: self.quota // 2], novel])[: self.quota]]
        self.group_of[key] = group
        self.groups = torch.cat([self.groups, torch.full((len(patches),), group)])
        self.patches = torch.cat([self.patches.to(patches), patches])

    def distances(self, grid: Tensor, group: int | None = None) -> Tensor:
        """The cosine distance from each patch of `grid` (..., width) to the nearest outside `group`, from 0 to 2."""
        others = self.patches if group is None else self.patches[self.groups != group]
        return (1 - nearest_similarity(F.normalize(grid, dim=-1), others)).clamp(0, 2)

    def detector(self) -> "Detector":
        """Set the threshold on the held-out images."""
        scores = sorted(image_score(self.distances(grid, group)) for group, grid in self.held_out.items())
        count = len(scores)
        # A new good image exceeds this one with a chance of at most `FALSE_ALARMS`, given 19 or more.
        threshold = scores[min(count, math.ceil((count + 1) * (1 - FALSE_ALARMS))) - 1]
        return Detector(self, threshold, count)


class Detector(nn.Module):
    """Scores images by a full `PatchBank`. Its `threshold` was set on so many `held_out` images."""

    output_names = ("score", "distances")

    def __init__(self, bank: PatchBank, threshold: float, held_out: int) -> None:
        super().__init__()
        self.bank, self.threshold, self.held_out = bank, threshold, held_out

    @classmethod
    def restored(cls, values: dict[str, Any], tensors: dict[str, Tensor], device: torch.device) -> "Detector":
        bank = PatchBank(1)
        bank.patches, bank.groups = tensors["patches"].to(device), tensors["groups"]
        bank.group_of = {bytes.fromhex(key): group for key, group in values["group_of"].items()}
        return cls(bank, values["threshold"], values["held_out"])

    def values(self) -> dict[str, Any]:
        group_of = {key.hex(): group for key, group in self.bank.group_of.items()}
        return {"threshold": self.threshold, "held_out": self.held_out, "group_of": group_of}

    def facts(self) -> dict[str, Any]:
        """What the user of an ONNX graph needs."""
        return {"threshold": self.threshold}

    def tensors(self) -> dict[str, Tensor]:
        return {"patches": self.bank.patches, "groups": self.bank.groups}

    def distances(self, grid: Tensor, key: bytes = b"") -> Tensor:
        """How odd each patch of `grid` is. An image that the bank has under `key` is not compared with its group."""
        return self.bank.distances(grid, self.bank.group_of.get(key))

    def forward(self, grids: Tensor) -> tuple[Tensor, Tensor]:
        """The scores (batch,) and distances (batch, rows, columns) of new images."""
        distances = self.distances(grids)
        return _scores(distances), distances


def _scores(distances: Tensor) -> Tensor:
    patches = distances.flatten(1)
    return patches.topk(torch.sym_max(1, (patches.shape[1] + ONE_IN // 2) // ONE_IN)).values.mean(dim=1)


def image_score(distances: Tensor) -> float:
    return float(_scores(distances[None]))


def heat_map(distances: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Smooth `distances` (rows, columns), and resize them to an image's `shape`."""
    enlarged = F.interpolate(distances[None, None].cpu(), scale_factor=MAP_PIXELS, mode="bilinear")
    return F.interpolate(TF.gaussian_blur(enlarged, [2 * MAP_PIXELS - 1] * 2, [BLUR] * 2), shape, mode="bilinear")[0, 0]


@dataclass
class Detection:
    """Collects the scores of good and faulty images, and of their pixels, which are only counted in narrow bins."""

    scores: list[float] = field(default_factory=list)
    are_faulty: list[bool] = field(default_factory=list)
    pixels: np.ndarray = field(default_factory=lambda: np.zeros((2, BINS + 1)))

    def add(self, distances: Tensor, is_faulty: bool, mask: np.ndarray | None) -> None:
        """`mask` is 0 at good pixels, above 0 at faulty ones, and below 0 where it is not known."""
        self.scores.append(image_score(distances))
        self.are_faulty.append(is_faulty)
        if mask is not None:
            bins = (heat_map(distances, mask.shape).clamp(0, 2) / 2).sqrt().mul(BINS).long().numpy()
            self.pixels += [np.bincount(bins[where], minlength=BINS + 1) for where in (mask == 0, mask > 0)]

    def results(self) -> dict[str, float]:
        ranks, are_faulty = np.unique(self.scores, return_inverse=True)[1], np.array(self.are_faulty, dtype=bool)
        images = np.array([np.bincount(ranks[where], minlength=len(ranks)) for where in (~are_faulty, are_faulty)])
        counts = {"image_auroc": images, "pixel_auroc": self.pixels}
        return {name: _auroc(*each) for name, each in counts.items() if each.any(axis=1).all()}


def _auroc(good: np.ndarray, faulty: np.ndarray) -> float:
    """The chance that a faulty item outscores a good one, from the counts of each at every score, lowest first."""
    return float((faulty * (good.cumsum() - good / 2)).sum() / good.sum() / faulty.sum())
