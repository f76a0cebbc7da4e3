"""How well a slot tokenizer draws images again, from more and more of their slots."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...data.transforms import Normalize
from ..report.page import Gallery, Tile
from ..report.pictures import to_picture
from .real_images import RealImages, shrunk
from .sampling import as_bytes, doubling, in_order, noise_of, own_batches

IMAGES, SHOWN, BATCH = 64, 10, 16
ERROR = "reconstruction_error"


class Reconstructions:
    """Errors are mean squares of pixels from 0 to 1."""

    shown_scores = (f"{ERROR}_1", ERROR)

    def __init__(self, real: RealImages, is_held_out: bool) -> None:
        self.real, self.is_held_out = real, is_held_out

    def describe(self) -> str:
        kind = "held-out" if self.is_held_out else "training"
        return f"the error of {len(self.real.items)} {kind} images, drawn again from 1, 2, 4 and more slots"

    @torch.no_grad()
    def measure(self, tokenizer: Any) -> tuple[dict[str, float], list[Gallery]]:
        config, views = tokenizer.config, self.real.views
        normalize, counts = Normalize(config.image_mean, config.image_std), doubling(config.num_slots)
        own = []
        for rows in own_batches(len(views), BATCH):
            slots = tokenizer.encode(normalize(views[rows]).to(tokenizer.device))
            own.append(
                (
                    rows,
                    torch.stack(
                        [tokenizer.decode(slots[:, :count], generator=noise_of(0, rows)) for count in counts], 1
                    ),
                )
            )
        drawn, wanted = in_order(own), shrunk(views, config.decoded_size) / 255

        errors = (drawn - wanted[:, None]).square().mean(dim=(0, 2, 3, 4)).tolist()
        scores = {f"{ERROR}_{count}": error for count, error in zip(counts, errors, strict=True)}
        scores |= {ERROR: errors[-1], f"{ERROR}_of_the_mean": float(wanted.var(dim=0, correction=0).mean())}
        tiles = [_tiles(wanted, "real")]
        tiles += [_tiles(drawn[:, column], f"{count} slot{'s' * (count > 1)}") for column, count in enumerate(counts)]
        return scores, [Gallery("Reconstructions", "Each row has more slots than the one above it.", tiles)]

    def results(self, first: Mapping[str, float], latest: Mapping[str, float]) -> dict[str, Any]:
        error, mean_image = latest[ERROR], latest[f"{ERROR}_of_the_mean"]
        trend = "Learning" if error < mean_image else "No better than the mean image"
        return {name: value for name, value in latest.items() if name != f"{ERROR}_of_the_mean"} | {
            "baselines": {"untrained": {ERROR: first[ERROR]}, "mean_image": {ERROR: mean_image}},
            "verdict": f"{trend}: the reconstruction error is {error:.3g} from all slots and "
            f"{latest[f'{ERROR}_1']:.3g} from one, against {mean_image:.3g} for the mean image.",
        }


def _tiles(images: Tensor, caption: str) -> list[Tile]:
    return [Tile(to_picture(image), caption) for image in as_bytes(images)[:SHOWN]]
