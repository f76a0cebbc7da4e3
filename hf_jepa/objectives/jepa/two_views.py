"""I-JEPA for small data: two views of each image, and a second prediction from one view's summary to the other's.

Hidden patches can be predicted from position and local texture, which a short run learns first. The summary of another
crop in other colours cannot, so that prediction makes the encoder learn what the image shows.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...backbones.settings import ModelSettings
from ...data.loading import Batch, BatchBuilder, Sample
from ...data.rng import Draws
from ...data.settings import DataSettings
from ...data.transforms import finished, joined
from ...training.objective import Clock, Loss, ParameterGroup
from ..shared import small_data
from . import IJepaSettings
from .ijepa import IJepa, MaskedImages
from .prediction import DISTANCES

VIEWS = 2
MOMENTUM = 0.9  # of the targets' statistics
FLOOR = 0.1  # a share of the mean variance that is added to each, so that directions with only noise stay weak
TINY = 1e-3  # more than the rounding error of a variance
NEWTON_STEPS = 16


class TwoViewIJepa(IJepa):
    """The teacher sees only the target patches, which is cheaper, and shares none with the student."""

    def __init__(self, settings: IJepaSettings, model: ModelSettings, data: DataSettings) -> None:
        super().__init__(settings, model, data)
        width, hidden = model.hidden_size, small_data.head_size(model)
        self.summary_head = nn.Sequential(
            nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.GELU(), nn.Linear(hidden, width)
        )
        self.whitener = TargetWhitener(width)

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values, [task] = self.normalize(finished(batch["drafts"])), self.tasks(batch)
        with torch.no_grad():
            tokens = self.target_encoder(pixel_values, task.targets[:, 0]).last_hidden_state
            features = self.targets_of(tokens)
            summaries, statistics = self.whitener(features.mean(dim=1))
        context = self.encoder(pixel_values, task.context).last_hidden_state
        distance = DISTANCES[self.settings.loss]
        patch_loss = distance(self.predict(context, task)[:, 0].float(), features)
        other_views = summaries.roll(len(context) // VIEWS, dims=0)
        summary_loss = distance(self.summary_head(context.mean(dim=1)).float(), other_views)
        metrics = {"prediction": patch_loss, "summary": summary_loss}
        return Loss(patch_loss + summary_loss, metrics, statistics)

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        self.whitener.update(statistics, clock.step)

    def batch_builder(self) -> BatchBuilder:
        return TwoViews(self.masked_images)

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        return super().masked_views({**batch, "images": finished(batch["drafts"]).chunk(VIEWS)[0]})

    def parameter_groups(self) -> list[ParameterGroup]:
        head = ParameterGroup(self.summary_head.parameters(), self.settings.head_learning_rate_factor)
        return [*super().parameter_groups(), head]

    def describe(self) -> str:
        return f"{super().describe()}; two views, each of which predicts the other's summary"


@dataclass(frozen=True)
class TwoViews:
    """Builds a batch with all first views and then all second ones, each with its own masks."""

    one: MaskedImages

    def __call__(self, samples: list[Sample], draws: Draws) -> Batch:
        images = [sample.image for sample in samples]
        views = [self.one.augment.drafts(images, draws) for _ in range(VIEWS)]
        masks = [self.one.sample_masks(draws) for _ in range(VIEWS)]
        return {
            "drafts": joined(views),
            "context": torch.cat([torch.from_numpy(each.context) for each in masks]),
            "targets": torch.cat([torch.from_numpy(each.targets) for each in masks]),
        }


class TargetWhitener(nn.Module):
    """Centres and decorrelates targets, so that a few strong directions, such as colour, cannot satisfy the loss.

    It uses running statistics, moved once per step. The batch's own would make accumulation inexact.
    """

    mean: Tensor
    products: Tensor  # the mean outer product
    matrix: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("products", torch.eye(width))
        self.register_buffer("matrix", torch.eye(width))

    def forward(self, rows: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Whitened `rows` (batch, width), and the statistics that `update` needs."""
        with torch.autocast(rows.device.type, enabled=False):
            return (rows - self.mean) @ self.matrix, {"mean": rows.mean(dim=0), "products": rows.T @ rows / len(rows)}

    def update(self, statistics: Mapping[str, Tensor], step: int) -> None:
        weight = max(1 - MOMENTUM, 1 / step)  # a plain mean at first, so that the starting values do not linger
        self.mean.lerp_(statistics["mean"], weight)
        self.products.lerp_(statistics["products"], weight)
        covariance = self.products - self.mean.outer(self.mean)
        floor = FLOOR * covariance.diagonal().mean() + TINY
        matrix = _inverse_root(covariance + floor * torch.eye(len(covariance), device=covariance.device))
        variance = (matrix @ covariance @ matrix).diagonal().mean()
        self.matrix.copy_(matrix * (variance.clamp(min=0) + TINY).rsqrt())


def _inverse_root(matrix: Tensor) -> Tensor:
    """The inverse square root of a positive definite matrix, by Newton-Schulz. A decomposition would stall a GPU."""
    identity = torch.eye(len(matrix), device=matrix.device)
    root, inverse = matrix / matrix.trace(), identity
    for _ in range(NEWTON_STEPS):
        correction = (3 * identity - inverse @ root) / 2
        root, inverse = root @ correction, correction @ inverse
    return inverse * matrix.trace().rsqrt()
