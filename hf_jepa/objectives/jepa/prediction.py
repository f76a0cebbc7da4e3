"""An encoder, its moving average, a predictor, and the loss between them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...backbones.vit.backbone import inner_loss_metrics
from ...data.loading import Batch
from ...data.settings import DataSettings
from ...data.transforms import Normalize
from ...models.mixer import take_tokens
from ...models.standardizer import TargetStandardizer
from ...pretrained.kinds import trained_backbone
from ...training.objective import Clock, Loss, Objective, ParameterGroup
from ...training.optim.ema import frozen_copy
from ...training.optim.schedules import in_steps
from ..shared.sigreg import SigReg
from . import MaskedSettings

DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "smooth_l1": F.smooth_l1_loss,
    "l1": F.l1_loss,
    "l2": F.mse_loss,
}


class Task(NamedTuple):
    """One prediction of `targets` from `context`. A batch's tasks weigh equally in the loss, whatever their sizes."""

    context: Tensor  # (batch, kept)
    targets: Tensor  # (batch, blocks, cells)
    predictor_options: Mapping[str, Any] = {}


class MaskedPrediction(Objective):
    """Base of I-JEPA and V-JEPA. A batch has its images or clips under "images", and whatever `tasks` needs."""

    def __init__(self, settings: MaskedSettings, data: DataSettings, encoder: Any, predictor: Any, cells: int) -> None:
        super().__init__()
        self.settings = settings
        self.cells = cells
        self.normalize = Normalize(data.image_mean, data.image_std)
        self.encoder = encoder
        self.target_encoder = frozen_copy(encoder)
        self.predictor = predictor
        width = encoder.config.hidden_size
        self.standardizer = TargetStandardizer(cells, width) if settings.standardize_targets else None
        self.sigreg = SigReg(width, settings.sigreg_slices) if settings.sigreg_weight else None
        self.compares_samples = settings.compares_samples

    @abstractmethod
    def tasks(self, batch: Batch) -> list[Task]: ...

    def forward(self, batch: Batch, clock: Clock) -> Loss:
        pixel_values, tasks = self.normalize(batch["images"]), self.tasks(batch)
        with torch.no_grad():
            features, statistics = self._standardized(self.target_encoder(pixel_values).last_hidden_state)

        distance = DISTANCES[self.settings.loss]
        encoded = [self.encoder(pixel_values, task.context, output_inner_losses=task is tasks[0]) for task in tasks]
        contexts = [output.last_hidden_state for output in encoded]
        losses = [
            distance(self.predict(context, task).float(), take_tokens(features, task.targets))
            for context, task in zip(contexts, tasks, strict=True)
        ]
        loss = torch.stack(losses).mean()
        metrics: dict[str, Tensor | float] = {
            "context_tokens": sum(task.context.shape[-1] for task in tasks) / len(tasks),
            "target_tokens": sum(task.targets.shape[-1] for task in tasks) / len(tasks),
            **inner_loss_metrics(encoded[0].inner_losses),
        }
        if self.sigreg:
            sigreg = self.sigreg(torch.stack([context.mean(dim=1) for context in contexts]))
            metrics |= {"prediction": loss, "sigreg": sigreg}
            loss = loss.lerp(sigreg, self.settings.sigreg_weight)
        return Loss(loss, metrics, statistics)

    def predict(self, context: Tensor, task: Task) -> Tensor:
        """Predict the task's target features, (batch, blocks, cells, width), from the encoded `context`."""
        return self.predictor(context, task.context, task.targets, **task.predictor_options)

    def _standardized(self, tokens: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        features = F.layer_norm(tokens.float(), tokens.shape[-1:])
        return self.standardizer(features) if self.standardizer else (features, {})

    def targets_of(self, tokens: Tensor) -> Tensor:
        return self._standardized(tokens)[0]

    def masked_views(self, batch: Batch) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return each image, or first frame of a clip, with one task's masks. The samples cycle through the tasks."""
        side, tasks = self.encoder.config.grid_size, self.tasks(batch)
        views = []
        for row, image in enumerate(batch["images"]):
            seen, predicted = (
                torch.zeros(self.cells).scatter(0, cells[row].flatten(), 1).view(-1, side, side)[0]
                for cells in tasks[row % len(tasks)][:2]
            )
            views.append((image[0] if image.ndim == 4 else image, seen, predicted))
        return views

    def after_step(self, statistics: Mapping[str, Tensor], clock: Clock) -> None:
        if self.standardizer:
            self.standardizer.update(statistics, clock.step)
        if self.sigreg:
            self.sigreg.redraw(clock.step)

    def parameter_groups(self) -> list[ParameterGroup]:
        return [
            ParameterGroup(self.encoder.parameters(), self._encoder_factor),
            ParameterGroup(self.predictor.parameters(), self.settings.head_learning_rate_factor),
        ]

    def _encoder_factor(self, clock: Clock) -> float:
        """Return the encoder's learning rate factor: 0 during the predictor's warm-up, then rising to 1.

        A random predictor's gradients would only damage a trained encoder. It then joins in gradually.
        """
        frozen = in_steps(self.settings.predictor_warmup_steps, clock.max_steps)
        return min(max((clock.step - frozen) / (frozen / 2), 0), 1) if frozen else 1.0

    def ema_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(self.encoder, self.target_encoder)]

    def exports(self) -> dict[str, nn.Module]:
        return {
            "": self.target_encoder if self.settings.export == "ema" else self.encoder,
            "predictor": self.predictor,
        }

    def watched_layers(self) -> dict[str, nn.Module]:
        return trained_backbone(self.encoder).end_layers()

    def describe_with(self, masks: str) -> str:
        settings = self.settings
        predictor = f"{settings.predictor_hidden_size} wide, {settings.predictor_num_hidden_layers} deep"
        if warmup := settings.predictor_warmup_steps:
            predictor += f", trained alone for the first {f'{warmup:.0%} of the' if warmup < 1 else int(warmup)} steps"
        sigreg = f"; SIGReg weighs {settings.sigreg_weight:g}" if self.sigreg else ""
        return f"{settings.title}{sigreg}; {masks}; predictor {predictor}"
