"""The pictures that `hf-jepa show` makes with a decoder: reconstructions, and predictions of a masked block."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ..data.transforms import Normalize
from ..evaluation.generation.real_images import shrunk
from ..evaluation.generation.sampling import as_bytes, powers_of_two, seeded_generator
from ..evaluation.report.pictures import masked_picture, to_picture

DECODINGS_OF_A_BLOCK = (
    2  # Decodings of the masked block. What they have in common comes from the prediction, not from the noise.
)


@torch.no_grad()
def decodings(tokenizer: Any, views: Tensor, centre: Sequence[int]) -> list[tuple[str, list[Image.Image]]]:
    """Return titled columns of pictures for uint8 `views`. The masked block is half their width, around `centre`."""
    config, rows = tokenizer.config, range(len(views))
    pixel_values = Normalize(config.image_mean, config.image_std)(views).to(tokenizer.device)
    slots = tokenizer.encode(pixel_values)
    columns = [("image", [to_picture(view) for view in views])]
    for count in powers_of_two(config.num_slots):
        drawn = as_bytes(tokenizer.decode(slots[:, :count], generator=seeded_generator(0, rows)))
        columns.append((f"{count} slots" if count > 1 else "1 slot", [to_picture(image) for image in drawn]))
    if tokenizer.predictor is None:
        return columns

    grid = config.encoder_config.grid_size
    top, left = (min(max(place - grid // 4 - (grid == 2), 0), grid - grid // 2) for place in centre)
    is_hidden = torch.zeros(grid, grid, dtype=torch.bool)
    is_hidden[top : top + grid // 2, left : left + grid // 2] = True
    columns.append(("hidden block", [masked_picture(view, ~is_hidden, is_hidden) for view in views]))
    slots = tokenizer.encode_predicted(pixel_values, is_hidden.flatten().to(tokenizer.device))
    in_block = F.interpolate(is_hidden[None, None].float(), config.decoded_size).bool()
    for seed in range(DECODINGS_OF_A_BLOCK):
        drawn = as_bytes(tokenizer.decode(slots, generator=seeded_generator(seed, rows)))
        filled = drawn.where(in_block, shrunk(views, config.decoded_size))
        columns.append((f"predicted, draw {seed + 1}", [to_picture(image) for image in filled]))
    return columns
