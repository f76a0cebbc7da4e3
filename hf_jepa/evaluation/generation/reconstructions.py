"""How well a slot tokenizer reconstructs images from increasing numbers of slots."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...data.transforms import Normalize
from ...training.progress import Scores
from ..evaluator import Evaluator, Measurement, Results, Subject
from ..report.page import Gallery, Tile
from ..report.pictures import to_picture
from ..run_context import RunContext
from .sampling import RealImages, as_bytes, gather_in_order, own_batches, powers_of_two, seeded_generator, shrunk

IMAGES, SHOWN, BATCH = 64, 10, 16
ERROR = "reconstruction_error"


class Reconstructions(Evaluator):
    """Measures reconstruction error, as the mean squared error of pixel values from 0 to 1."""

    prefixes = (ERROR,)
    shown = (f"{ERROR}_1", ERROR)

    def __init__(self, run: RunContext) -> None:
        data, self.autocast = run.data, run.accelerator.autocast
        self.real = RealImages.read(data.eval or data.train, IMAGES, run.reader, run.reader.image_size, False)
        self.is_held_out = bool(data.eval)
        (run.unreadable_held_out if data.eval else run.unreadable).update(self.real.unreadable)

    def describe(self) -> str:
        kind = "held-out" if self.is_held_out else "training"
        return f"the error of {len(self.real.items)} {kind} images, drawn again from 1, 2, 4 and more slots"

    @torch.no_grad()
    def measure(self, subject: Subject) -> Measurement:
        tokenizer, config, views = subject.model, subject.model.config, self.real.views
        normalize, counts = Normalize(config.image_mean, config.image_std), powers_of_two(config.num_slots)
        own = []
        with self.autocast():
            for rows in own_batches(len(views), BATCH):
                slots = tokenizer.encode(normalize(views[rows]).to(tokenizer.device))
                decoded = [tokenizer.decode(slots[:, :count], generator=seeded_generator(0, rows)) for count in counts]
                own.append((rows, torch.stack(decoded, 1)))
        drawn, wanted = gather_in_order(own), shrunk(views, config.decoded_size) / 255

        errors = (drawn - wanted[:, None]).square().mean(dim=(0, 2, 3, 4)).tolist()
        scores = {f"{ERROR}_{count}": error for count, error in zip(counts, errors, strict=True)}
        scores |= {ERROR: errors[-1], f"{ERROR}_of_the_mean": float(wanted.var(dim=0, correction=0).mean())}
        tiles = [_tiles(wanted, "real")]
        tiles += [
            _tiles(drawn[:, column], f"{count} slots" if count > 1 else "1 slot") for column, count in enumerate(counts)
        ]
        gallery = Gallery("Reconstructions", "Each row has more slots than the one above it.", tiles)
        return Measurement(scores, lambda: [gallery])

    def results(self, scores: Mapping[str, Scores]) -> dict[str, Any]:
        latest = dict(scores["encoder"])
        baselines = {"untrained": scores["untrained"][ERROR], "mean_image": latest.pop(f"{ERROR}_of_the_mean")}
        return latest | {
            "baselines": {name: {ERROR: error} for name, error in baselines.items()},
            "scoring": self.describe(),
        }

    def judge(self, results: Results) -> None:
        error, from_one, mean_image = (results.latest[ERROR + ending] for ending in ("", "_1", "_of_the_mean"))
        results.verdict = (
            f"{'Learning' if error < mean_image else 'No better than the mean image'}: the reconstruction error is "
            f"{error:.3g} from all slots and {from_one:.3g} from one, against {mean_image:.3g} for the mean image."
        )


def _tiles(images: Tensor, caption: str) -> list[Tile]:
    return [Tile(to_picture(image), caption) for image in as_bytes(images)[:SHOWN]]
