"""The targets of adapting: the directions of a frozen encoder's features in which an image's views agree."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FLOOR = 0.1  # the share of the mean variance that is added to each, so that directions with only noise stay weak
IMAGES_FOR_FLOOR = 1000  # With fewer, the estimates are noisier, and the floor rises.
TINY = 1e-12  # for images that are all alike


class SharedFeatures(nn.Module):
    """A linear map from an image's features at several depths to a unit vector. It is fitted once, in closed form.

    The features are whitened, and each direction is then weighed by the share of its variance that comes from the
    image and not from the view. That is a canonical correlation analysis between views.
    """

    mean: Tensor
    matrix: Tensor

    def __init__(self, sizes: list[int], width: int) -> None:
        """`sizes` are the widths of the parts that make up the features. The last part is the encoder's own output."""
        super().__init__()
        self.sizes = sizes
        self.register_buffer("mean", torch.zeros(sum(sizes)))
        self.register_buffer("matrix", torch.zeros(sum(sizes), width))

    @property
    def is_fitted(self) -> bool:
        return bool(self.matrix.any())

    def forward(self, features: Tensor) -> Tensor:
        """Turn `features` (images, views, sum of sizes) into targets (images, width)."""
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(F.normalize((features - self.mean) @ self.matrix, dim=-1).mean(dim=1), dim=-1)

    @torch.no_grad()
    def fit(self, features: Tensor) -> None:
        """Fit the map to `features` (images, views, sum of sizes)."""
        features, (images, views, _), width = features.cpu().double(), features.shape, self.matrix.shape[1]
        mean = features.mean(dim=(0, 1))
        centred = features - mean
        # Every part gets the same variance in all.
        scale = torch.cat(
            [
                (part.square().sum(-1).mean() + TINY).rsqrt().expand(part.shape[-1])
                for part in centred.split(self.sizes, -1)
            ]
        )
        scaled = centred * scale
        total = _second_moment(scaled)
        of_views = _second_moment(scaled - scaled.mean(dim=1, keepdim=True)) * views / (views - 1)

        variances, axes = torch.linalg.eigh(total)
        floor = FLOOR * max(1, IMAGES_FOR_FLOOR / images) ** 0.5 * variances.mean()
        whitener = axes * (variances.clamp(min=0) + floor + TINY).rsqrt()
        shares, directions = torch.linalg.eigh(whitener.T @ (total - of_views) @ whitener)
        matrix = scale[:, None] * whitener @ (directions * shares.clamp(min=0))[:, -width:]

        # Any rotation is as good a target, so take the nearest to what the encoder already gives.
        targets, outputs = (F.normalize(each.flatten(0, 1)) for each in (centred @ matrix, centred[..., -width:]))
        left, _, right = torch.linalg.svd(targets.T @ outputs)
        self.mean.copy_(mean)
        self.matrix.copy_(matrix @ left @ right)


def _second_moment(features: Tensor) -> Tensor:
    rows = features.flatten(0, 1)
    return rows.T @ rows / len(rows)
