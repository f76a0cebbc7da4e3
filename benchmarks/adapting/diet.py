"""DIET (arXiv 2509.06990), for comparison: every image is a class of its own. It takes the flags of `hf-jepa train`."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from hf_jepa import Clock, Draws, Loss, Objective, ParameterGroup, Parts, Recipe, Sample, train

IMAGES = 1000
LABEL_SMOOTHING = 0.3
HEAD_RATE_FACTOR, HEAD_ALONE = 20, 0.1  # The head learns alone for this share of the run.


@dataclass
class NumberedViews:
    """Numbers the images as they are first seen, so it cannot run in loader workers."""

    parts: Parts
    numbers: dict[int, int] = field(default_factory=dict)

    def __call__(self, samples: list[Sample], draws: Draws) -> dict[str, torch.Tensor]:
        keys = [hash(sample.image.numpy().tobytes()) for sample in samples]
        numbers = [self.numbers.setdefault(key, len(self.numbers)) for key in keys]
        return {"views": self.parts.augment(samples, draws), "numbers": torch.tensor(numbers)}


class Diet(Objective):
    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.encoder, self.normalize, self.views = parts.encoder, parts.normalize, NumberedViews(parts)
        self.head = nn.Linear(parts.encoder.config.hidden_size, IMAGES, bias=False)

    def batch_builder(self) -> NumberedViews:
        return self.views

    def forward(self, batch: dict[str, torch.Tensor], clock: Clock) -> Loss:
        logits = self.head(self.encoder(self.normalize(batch["views"])).class_token)
        return Loss(F.cross_entropy(logits, batch["numbers"], label_smoothing=LABEL_SMOOTHING))

    def parameter_groups(self) -> list[ParameterGroup]:
        trained = [weight for weight in self.encoder.parameters() if weight.requires_grad]
        return [
            ParameterGroup(trained, lambda clock: float(clock.step >= HEAD_ALONE * clock.max_steps)),
            ParameterGroup(list(self.head.parameters()), HEAD_RATE_FACTOR),
        ]

    def exports(self) -> dict[str, Any]:
        return {"": self.encoder}


if __name__ == "__main__":
    flags = {key.removeprefix("--"): value for key, value in zip(sys.argv[1::2], sys.argv[2::2], strict=True)}
    train(Recipe.from_layers(flags), objective=Diet)
