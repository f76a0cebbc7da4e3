"""Batch normalisation that gives one result on any number of processes, and whose forward pass changes no weights.

Torch's `SyncBatchNorm` needs GPUs. It also moves its running statistics in every pass, even in one that is repeated
for gradient checkpointing, or whose step is skipped.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from .global_batch import global_mean, process_count

DEFAULT_MOMENTUM = 0.1


class SharedBatchNorm(_BatchNorm):
    """Normalises over all processes' batches. The trainer moves its running statistics, once for each step.

    A frozen one keeps to its running statistics, so that a frozen stage always gives the same output.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    moments: Tensor | None  # (2, channels): the mean and mean square of the first input since `take_moments`

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not all(weight.requires_grad for weight in self.parameters(recurse=False)):
            output = F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        else:
            output, mean, variance = self._over_processes(input) if process_count() > 1 else self._alone(input)
            if self.moments is None:
                with torch.no_grad():
                    self.moments = torch.stack([mean, variance + mean.square()])
        for layer in self.children():  # timm's own class ends with dropout and an activation.
            output = layer(output)
        return output

    def _alone(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, unbiased = torch.zeros_like(self.running_mean), torch.zeros_like(self.running_var)
        output = F.batch_norm(input, mean, unbiased, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)
        return output, mean, unbiased * (1 - self.num_features / input.numel())

    def _over_processes(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = input.float().movedim(1, -1)  # (batch, ..., channels)
        mean = global_mean(values.flatten(0, -2), 0)
        centred = values - mean
        variance = global_mean(centred.square().flatten(0, -2), 0)
        scale = (variance + self.eps).rsqrt()
        output = self.bias.addcmul(centred, scale * self.weight) if self.affine else centred * scale
        # A copy, since FSDP2 loses its hook on a view that a residual block then adds to in place.
        return output.movedim(-1, 1).to(input.dtype, copy=True), mean, variance

    def take_moments(self) -> Tensor | None:
        moments, self.moments = self.moments, None
        return moments

    def update(self, moments: Tensor) -> None:
        """Move the running statistics towards the `moments` of a whole step's batch."""
        mean, mean_square = moments
        self.running_mean.lerp_(mean, self.momentum or DEFAULT_MOMENTUM)
        self.running_var.lerp_((mean_square - mean.square()).clamp(min=0), self.momentum or DEFAULT_MOMENTUM)
        self.num_batches_tracked.add_(1)


def share_batch_norms(model: nn.Module) -> None:
    """Make each batch norm in `model` a `SharedBatchNorm`. The names of its weights stay as they are."""
    for module in model.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            module.__class__ = SharedBatchNorm
            vars(module)["moments"] = None


def shared_batch_norms(model: nn.Module) -> dict[str, SharedBatchNorm]:
    return {name: module for name, module in model.named_modules() if isinstance(module, SharedBatchNorm)}
