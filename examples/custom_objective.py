"""A method of your own: VICReg (https://arxiv.org/abs/2105.04906), with every service of a built-in one.

Usage: python examples/custom_objective.py DATA OUTPUT_DIR STEPS
"""

import sys
from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from hf_jepa import Clock, Draws, Loss, Objective, Parts, Recipe, Sample, train


def two_views(augment: Callable, samples: list[Sample], draws: Draws) -> dict[str, Tensor]:
    """Runs in a loader worker. All its randomness comes from `draws`, which makes a resume exact."""
    return {"first": augment(samples, draws), "second": augment(samples, draws)}


class VicReg(Objective):
    compares_samples = True  # through the variance and covariance, here those of one device's batch

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.encoder, self.augment, self.normalize = parts.encoder, parts.augment, parts.normalize
        width = self.encoder.config.hidden_size
        self.projector = nn.Sequential(nn.Linear(width, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 64))

    def batch_builder(self) -> Callable:
        return partial(two_views, self.augment)

    def forward(self, batch: dict[str, Tensor], clock: Clock) -> Loss:
        features = (self.encoder(self.normalize(views)).pooler_output for views in batch.values())
        first, second = (self.projector(each).float() for each in features)  # (batch, 64)
        invariance = (first - second).square().mean()
        covariance = (first.T.cov() + second.T.cov()) / 2
        variance = covariance.diag()
        too_narrow = (1 - (variance + 1e-4).sqrt()).relu().mean()
        redundancy = (covariance - variance.diag()).square().sum() / len(variance)
        loss = 25 * invariance + 25 * too_narrow + redundancy
        return Loss(loss, {"invariance": invariance, "too_narrow": too_narrow, "redundancy": redundancy})

    def exports(self) -> dict[str, nn.Module]:
        return {"": self.encoder}


if __name__ == "__main__":
    data, output_dir, steps = sys.argv[1:]
    recipe = Recipe(data={"train": data}, output_dir=output_dir, max_steps=int(steps), resume_from_checkpoint="auto")
    train(recipe, objective=VicReg)
