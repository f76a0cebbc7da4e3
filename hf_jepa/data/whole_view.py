"""Resizing all of an image to whole patches."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

MAX_ASPECT = 4  # A longer image gets no more patches than one of this shape.


@dataclass(frozen=True)
class WholeView:
    side: int  # the shorter one, in pixels
    stride: int
    shape: tuple[int, int] | None = None  # the height and width of every image, unless each keeps its proportions
    max_aspect: float = MAX_ASPECT  # At 1, every image gets the patches of a square.

    @classmethod
    def find(
        cls, encode: Callable[[Tensor, str], Tensor], channels: int, own_size: int, side_for: Callable[[int], int]
    ) -> "WholeView":
        """Try which shapes a model takes, as few say so. `side_for` gives the wanted side from the model's stride."""

        def grid(height: int, width: int) -> tuple[int, ...]:
            return tuple(encode(torch.zeros(1, channels, height, width), "dense").shape[1:3])

        stride = round(own_size / grid(own_size, own_size)[0])
        cells = max(1, round(side_for(stride) / stride))
        for columns in (cells + 1, cells):
            with suppress(ValueError, RuntimeError, AssertionError):
                if grid(cells * stride, columns * stride) == (cells, columns):
                    return cls(cells * stride, stride, (cells * stride,) * 2 if columns == cells else None)
        return cls(own_size, stride, (own_size, own_size))

    def __call__(self, image: Tensor) -> Tensor:
        return TF.resize(image, list(self.shape_for(*image.shape[-2:])), TF.InterpolationMode.BICUBIC)

    def shape_for(self, height: float, width: float) -> tuple[int, int]:
        scale = self.side / max(min(height, width), math.sqrt(height * width / self.max_aspect))
        longest = MAX_ASPECT**2 * self.side
        rows, columns = (max(1, round(min(scale * side, longest) / self.stride)) for side in (height, width))
        return self.shape or (rows * self.stride, columns * self.stride)
