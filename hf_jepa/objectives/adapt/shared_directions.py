"""Finding the directions in a feature space on which the views of a sample, and its neighbours, agree."""

import torch
from torch import Tensor
from torch.nn import functional as F

FLOOR = 0.1  # the share of the mean variance that is added to each, so that directions with only noise stay weak
SAMPLES_FOR_FLOOR = 1000  # With fewer, the estimates are noisier, and the floor rises.
TINY = 1e-12  # for samples that are all alike
IMAGES_FOR_NEIGHBOURS = 1000  # Among fewer, the nearest are more often of another kind, so they count for less.
ROWS_AT_ONCE = 1024
STILL_WEIGHT = 0.5  # of what stays the same throughout a clip, beside 1 for what changes


def shared_directions(centred: Tensor, neighbours: int = 0) -> Tensor:
    """A matrix (values, values) that whitens features, and weighs each direction by how far views agree on it.

    That is a canonical correlation analysis between views. The last columns have the most weight. `centred` is
    (images, views, values), or for clips (clips, views, steps, values). What stays still in a clip, such as its
    background, is the easiest to agree on, so it counts for less, and the weights are squared to make that tell.

    Views also agree on what is peculiar to one image. So the weights may be found once more, from what each
    shares with its nearest `neighbours` under the first ones.
    """
    total = _second_moment(centred)
    shared = total - _of_views(centred)
    is_video = centred.ndim == 4
    if is_video:
        changes = centred - centred.mean(dim=2, keepdim=True)
        shared_changes = _second_moment(changes) - _of_views(changes)
        shared = shared_changes + STILL_WEIGHT * (shared - shared_changes)
    variances, axes = torch.linalg.eigh(total)
    samples = centred[:, 0].shape[:-1].numel()
    floor = FLOOR * max(1, SAMPLES_FOR_FLOOR / samples) ** 0.5 * variances.mean()
    whitener = axes * (variances.clamp(min=0) + floor + TINY).rsqrt()
    by_views = _weighted(whitener, shared, power=2 if is_video else 1)
    if not neighbours:
        return by_views
    with_neighbours = _with_neighbours(centred, by_views, neighbours)
    return _weighted(whitener, shared.lerp(with_neighbours, min(1, len(centred) / IMAGES_FOR_NEIGHBOURS)))


def _weighted(whitener: Tensor, shared: Tensor, power: int = 1) -> Tensor:
    shares, directions = torch.linalg.eigh(whitener.T @ shared @ whitener)
    return whitener @ (directions * shares.clamp(min=0) ** power)


def _with_neighbours(centred: Tensor, matrix: Tensor, count: int) -> Tensor:
    """The symmetric covariance between each image and its neighbours, which are the nearest after `matrix`."""
    images = centred.mean(dim=1)
    unit, neighbours = F.normalize(images @ matrix).float(), []
    for start in range(0, len(images), ROWS_AT_ONCE):
        similarity = unit[start : start + ROWS_AT_ONCE] @ unit.T
        similarity.diagonal(start).fill_(-torch.inf)
        neighbours.append(images[similarity.topk(min(count, max(1, len(images) - 1))).indices].mean(dim=1))
    covariance = images.T @ torch.cat(neighbours) / len(images)
    return (covariance + covariance.T) / 2


def _of_views(features: Tensor) -> Tensor:
    """The second moment of what differs between the views of a sample."""
    views = features.shape[1]
    return _second_moment(features - features.mean(dim=1, keepdim=True)) * views / (views - 1)


def _second_moment(features: Tensor) -> Tensor:
    rows = features.flatten(0, -2)
    return rows.T @ rows / len(rows)
