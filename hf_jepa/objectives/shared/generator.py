"""What the slot tokenizer's and the prior's objectives share."""

import copy
from typing import Any, Self

from torch import nn

from ...training.objective import Objective


class Generator(Objective):
    """Base of the generative objectives. `exported` is frozen, and one of its parts is the EMA of a `trained_copy`."""

    def __init__(self, exported: Any) -> None:
        super().__init__()
        self.exported = exported.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.exported.eval()
        return self

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.exported}


def trained_copy(part: Any) -> Any:
    return copy.deepcopy(part).requires_grad_(True).train()
