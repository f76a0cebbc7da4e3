"""Contrastive batches: one view of each image or clip, and the tokens of one of its captions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data.loading import Batch, Sample
from ...data.rng import Draws
from ...data.transforms import Augmentation
from ...pretrained.text_tower import tokenized


@dataclass(frozen=True)
class CaptionedViews:
    augment: Augmentation
    tokenizer: Any
    has_fixed_length: bool  # for torch.compile; otherwise a batch is padded to its longest caption
    cells: int
    kept_cells: int

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        captions = [
            sample.captions[int(uniform * len(sample.captions))]
            for sample, uniform in zip(samples, draws.uniform(), strict=True)
        ]
        batch = tokenized(self.tokenizer, captions, self.has_fixed_length)
        batch["images"] = self.augment([sample.image for sample in samples], draws)
        if self.kept_cells < self.cells:
            batch["kept"] = torch.from_numpy(np.sort(draws.uniform(self.cells).argsort()[:, : self.kept_cells]))
        return batch
