"""The symmetric loss of CLIP, over the batch of all processes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...common.global_batch import gathered, process_count, process_rank


def contrastive_loss(
    pixels: Tensor, texts: Tensor, scale: Tensor, local_loss: bool = True, gather_with_grad: bool = True
) -> tuple[Tensor, Tensor]:
    """Return the loss and the image-to-text accuracy, given this process's pairs of unit vectors (batch, width).

    With `gather_with_grad`, the processes' mean gradient is that of one process with the whole batch.
    """
    first = process_rank() * len(pixels)
    pairs = torch.cat([pixels, texts], dim=1)
    everyone = gathered(pairs, gather_with_grad or process_count() == 1)
    if not (local_loss or gather_with_grad):  # Or nothing would carry a gradient.
        everyone = everyone.slice_scatter(pairs, start=first, end=first + len(pairs))
    all_pixels, all_texts = everyone.chunk(2, dim=1)

    with torch.autocast(pixels.device.type, enabled=False):  # In bf16, a logit near 100 is rounded to a half.
        if local_loss:
            to_text, to_pixels = scale * pixels @ all_texts.T, scale * texts @ all_pixels.T
        else:
            to_text = scale * all_pixels @ all_texts.T
            to_pixels, first = to_text.T, 0
    partners = torch.arange(first, first + len(to_text), device=pixels.device)
    loss = (F.cross_entropy(to_text, partners) + F.cross_entropy(to_pixels, partners)) / 2
    return loss, (to_text.argmax(dim=1) == partners).float().mean()
