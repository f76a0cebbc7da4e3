"""Finding near copies by their thumbnails: second shots, re-saved or mirrored files, and the frames of a clip.

A few samples are copies if they are much nearer to each other than to any other. That needs no fixed distance, so it
also holds where all pictures look alike. It uses no model, so all models are scored on the same groups.
"""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as TF

SIDE, FRAMES = 8, 4
NEIGHBOURS, ROWS_AT_ONCE = 12, 1024
NEARNESS = 0.5  # of the longest link among copies, to the distance from them to any other sample
# A large share of a class is a kind of picture that will come again, as a part on a production line does. These are
# the largest shares that count as copies, for clusters of up to so many pictures.
CLASS_SHARES = {4: 1 / 2, 10: 1 / 3, math.inf: 1 / 8}
UNLABELLED_SHARES = {4: 1 / 2, 10: 1 / 8, math.inf: 1 / 20}
CLIP_FACTOR = 4  # by which the last may be larger for a clip: its names come in a row, and no other scene is near
FAR = 0.4  # of the usual distance between two pictures
LEAST_COMPARED, MAX_COMPARED = 5, 100_000


def thumbnail(image: Tensor) -> Tensor:
    """Shrink an image (channels, height, width) or a clip to (planes, SIDE, SIDE)."""
    if image.ndim == 4:
        image = image[torch.linspace(0, len(image) - 1, FRAMES).round().long()].flatten(0, 1)
    return F.adaptive_avg_pool2d(TF.to_dtype(image, torch.float32, scale=True), SIDE)


class Copies(NamedTuple):
    sets: list[list[int]]  # of rows; they may overlap
    in_kinds: set[int]  # the rows in clusters that are too large to be copies, but are not a whole class


def find_copies(thumbnails: np.ndarray, classes: np.ndarray) -> Copies:
    """The rows must be in the order of their names. `classes` has each row's class, or the same number for all."""
    same: dict[int, list[int]] = {}
    for row, pixels in enumerate(thumbnails):
        same.setdefault(hash(pixels.tobytes()), []).append(row)
    found, distinct = list(same.values()), np.array([rows[0] for rows in same.values()])
    in_kinds: set[int] = set()
    if LEAST_COMPARED <= len(distinct) <= MAX_COMPARED:
        plain, classes = torch.from_numpy(thumbnails[distinct]).nan_to_num(), classes[distinct]
        contrasts = plain - plain.mean((1, 2, 3), keepdim=True)  # They are the same at another exposure.
        contrasts = F.normalize(contrasts.flatten(1), dim=1).view_as(plain)
        class_sizes = Counter(classes.tolist())
        shares = CLASS_SHARES if len(class_sizes) > 1 else UNLABELLED_SHARES
        for pictures in (plain - plain.mean(), contrasts):
            usual = float((2 * pictures.var(0).sum()).sqrt())
            for rows in _clusters(*_neighbours(pictures)):
                [(label, count)] = Counter(classes[rows].tolist()).most_common(1)
                share = next(share for most, share in shares.items() if len(rows) <= most)
                may_be_a_clip = (
                    max(rows) - min(rows) < 1.25 * len(rows) and count == len(rows) <= class_sizes[label] / 2
                )
                if may_be_a_clip and count > share * class_sizes[label] and _gap(pictures, rows) > FAR * usual:
                    share = max(share, CLIP_FACTOR * shares[math.inf])
                if count <= share * class_sizes[label]:
                    found.append(distinct[rows].tolist())
                elif count == len(rows) <= class_sizes[label] / 2:
                    in_kinds.update(distinct[rows].tolist())
    return Copies([rows for rows in found if len(rows) > 1], in_kinds)


def _neighbours(pictures: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The distances to each picture's nearest others, as they are or mirrored, and their rows."""
    vectors, mirrored = pictures.flatten(1), pictures.flip(-1).flatten(1)
    squares, distances, rows = vectors.square().sum(1), [], []
    for start in range(0, len(vectors), ROWS_AT_ONCE):
        own = slice(start, start + ROWS_AT_ONCE)
        closeness = 2 * (vectors[own] @ vectors.T).maximum(mirrored[own] @ vectors.T) - squares
        closeness.diagonal(start).fill_(-torch.inf)
        nearest = closeness.topk(min(NEIGHBOURS, len(vectors) - 1)).indices
        # Measured again, because a difference of large products hides small distances.
        plain, turned = ((vectors[nearest] - each[own, None]).norm(dim=2) for each in (vectors, mirrored))
        distances.append(plain.minimum(turned))
        rows.append(nearest)
    return torch.cat(distances).numpy(), torch.cat(rows).numpy()


def _gap(pictures: Tensor, rows: list[int]) -> float:
    """The distance from the first of `rows` to the nearest picture outside them."""
    distances = (pictures - pictures[rows[0]]).flatten(1).norm(dim=1)
    distances[rows] = torch.inf
    return float(distances.min())


def _clusters(distances: np.ndarray, neighbours: np.ndarray) -> Iterator[list[int]]:
    """Link the nearest rows first. Yield each cluster whose next link is much longer than its own, or that has none."""
    members, cluster_of = {row: [row] for row in range(len(distances))}, list(range(len(distances)))
    longest = [0.0] * len(distances)
    order = np.argsort(distances, axis=None, kind="stable")
    links = zip(
        distances.ravel()[order].tolist(),
        (order // distances.shape[1]).tolist(),
        neighbours.ravel()[order].tolist(),
        strict=True,
    )
    for length, first, second in links:
        kept, joined = sorted((cluster_of[first], cluster_of[second]), key=lambda cluster: -len(members[cluster]))
        if kept == joined:
            continue
        for cluster in (kept, joined):
            if len(members[cluster]) > 1 and longest[cluster] < NEARNESS * length:
                yield list(members[cluster])
        for row in members[joined]:
            cluster_of[row] = kept
        members[kept] += members.pop(joined)
        longest[kept] = length
    yield from members.values()
