"""The part of a model's preprocessing that follows resizing, as a layer that runs on a device or in a graph."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.settings import DataSettings


class PixelMap(nn.Module):
    """Turns images (batch, channels, rows, columns), as `data` reads them, into a model's `pixel_values`.

    Processors scale, shift and reorder channels under many names, so the map is found by trying plain colours.
    """

    origin: Tensor
    weight: Tensor
    bias: Tensor

    def __init__(self, prepare: Callable[[Tensor], Tensor], data: DataSettings, image_size: int) -> None:
        super().__init__()
        origin, steps = torch.zeros(data.num_channels), torch.full([data.num_channels], 255.0)
        if data.high_precision:
            origin, steps = torch.tensor(data.image_mean), torch.tensor(data.image_std)
        colours = torch.cat([origin[None], origin + steps.diag()]).to(pixel_dtype(data))
        images = (colour.view(-1, 1, 1).repeat(1, image_size, image_size) for colour in colours)
        mapped = torch.stack([prepare(image)[:, image_size // 2, image_size // 2] for image in images])
        self.register_buffer("origin", origin.view(-1, 1, 1), persistent=False)
        self.register_buffer("weight", ((mapped[1:] - mapped[0]).T / steps)[..., None, None], persistent=False)
        self.register_buffer("bias", mapped[0], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return F.conv2d(images.float() - self.origin, self.weight, self.bias)


def pixel_dtype(data: DataSettings) -> torch.dtype:
    return torch.float32 if data.high_precision else torch.uint8
