"""The fixed views of an image that a prior is trained on. Being fixed, their slots can be cached."""

import math

from torch import Tensor

from ...data.transforms import evaluation_view

VIEW_COUNTS = {"centre": 1, "mirror": 2, "ten_crop": 20}
ZOOMS = (1.05, 1.1)


def fixed_view(image: Tensor, size: int, number: int) -> Tensor:
    """Return the fixed view of `image` that has this `number`. Views 0 and 1 are the centre crop.

    Odd numbers are mirrored. From 2 on they are the four corners and the centre of two larger centre crops.
    """
    crop, is_mirrored = divmod(number, 2)
    if crop == 0:
        view = evaluation_view(image, size)
    else:
        zoom, place = divmod(crop - 1, 5)
        larger = evaluation_view(image, side := math.floor(ZOOMS[zoom] * size))
        spare = side - size
        top, left = [(0, 0), (0, spare), (spare, 0), (spare, spare), (spare // 2, spare // 2)][place]
        view = larger[..., top : top + size, left : left + size]
    return view.flip(-1) if is_mirrored else view


def view_numbers(kind: str) -> range:
    first = 2 if kind == "ten_crop" else 0
    return range(first, first + VIEW_COUNTS[kind])
