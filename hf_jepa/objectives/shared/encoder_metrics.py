"""What every method logs of its encoder."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def end_layers(encoder: Any) -> dict[str, nn.Module]:
    """For `watched_layers`."""
    return {"first_layer": encoder.layers[0], "last_layer": encoder.layers[-1]}


def inner_loss_metrics(inner_losses: Mapping[int, Tensor] | None) -> dict[str, Tensor]:
    """Of MTTT layers: `inner_loss_<layer>_<inner steps taken>`, as means over the batch."""
    return {
        f"inner_loss_{layer}_{steps}": loss
        for layer, losses in (inner_losses or {}).items()
        for steps, loss in enumerate(losses.float().mean(dim=0))
    }
