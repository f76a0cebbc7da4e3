"""The parts of a stock parent that are not its encoder, with which an adapted model is saved in the parent's format."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

REMAINDER = "remainder"  # its name among an objective's exports


class Remainder(nn.Module):
    """A parent's config, and its tensors outside the encoder, such as a pooler or a text tower. They never change.

    It is a module so that checkpoints hold it, and a resumed run needs no parent. `config` is plain JSON: the parent's
    config under "stock", and the shape of each tensor under "shapes".
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.weights = nn.ParameterList(map(torch.zeros, config["shapes"].values())).requires_grad_(False)

    @classmethod
    def of(cls, stock_config: dict[str, Any], tensors: Mapping[str, Tensor]) -> "Remainder":
        weights = {name: each for name, each in tensors.items() if each.is_floating_point() and each.numel()}
        remainder = cls({"stock": stock_config, "shapes": {name: list(each.shape) for name, each in weights.items()}})
        for own, stored in zip(remainder.weights, weights.values(), strict=True):
            own.copy_(stored)
        return remainder

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.config["shapes"], self.weights, strict=True))
