"""What MTTT layers report of their own training, as metrics."""

from collections.abc import Mapping

from torch import Tensor


def inner_loss_metrics(inner_losses: Mapping[int, Tensor] | None) -> dict[str, Tensor]:
    """`inner_loss_<layer>_<inner steps taken>`, as means over the batch."""
    return {
        f"inner_loss_{layer}_{steps}": loss
        for layer, losses in (inner_losses or {}).items()
        for steps, loss in enumerate(losses.float().mean(dim=0))
    }
