"""What the slot tokenizer's and the prior's objectives share."""

from typing import Any, Self

from torch import nn

from ..training.objective import Objective


class Generator(Objective):
    """`exported` is frozen, and one of its parts is the average of a copy that is trained."""

    exported: Any

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.exported.eval()
        return self

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.exported}
