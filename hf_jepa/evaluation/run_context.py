"""The parts of a run that its evaluators need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from ..data.loading import BatchLayout
from ..data.opening import RunData
from ..data.reading import ImageReader
from ..data.transforms import Normalize
from ..pretrained.encoder import features_of
from ..pretrained.kinds import trained_backbone
from ..training.objective import Objective
from ..training.progress import Scores
from .evaluator import Stopwatch, Subject
from .features.eval_subset import EvalSubset


@dataclass
class RunContext:
    data: RunData
    reader: ImageReader
    objective: Objective
    accelerator: Accelerator
    layout: BatchLayout  # of the training batches
    batch_size: int  # for evaluation
    may_cross_validate: bool = True  # if there are few labels and none is held out
    pooling: str = "mean"  # of the features that are scored
    first_scores: Scores | None = None  # a resumed run's at step 0
    time_pooling: str = "mean"

    # Evaluators note here what was wrong with the samples that they read, and the run reports it.
    unreadable: dict[str, str] = field(default_factory=dict)
    unreadable_held_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def may_score(self, name: str) -> bool:
        """A resumed run gets no score that it did not have at step 0, since nothing would compare with it."""
        return self.first_scores is None or name in self.first_scores

    def subset(self, always_cross_validates: bool = False) -> EvalSubset:
        """Choose and decode the samples on which an encoder is scored."""
        data, options = self.data, (self.batch_size, self.may_cross_validate, always_cross_validates, self.pooling)
        subset = EvalSubset(data.train, data.eval, self.reader, *options, self.time_pooling)
        self.unreadable |= subset.unreadable
        self.unreadable_held_out |= subset.unreadable_held_out
        return subset

    def subject(self, model: Any, name: str = "encoder") -> Subject:
        """Wrap one of the run's models as a `Subject` that takes the views from `ImageReader.read_view`."""
        backbone = trained_backbone(model)

        def encode(views: Tensor, pooling: str) -> Tensor:
            return self.on_views(
                lambda pixel_values: features_of(model, backbone, pixel_values, pooling, self.time_pooling)
            )(views)

        return Subject(name, Stopwatch(encode), model)

    def on_views(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Adapt a function of normalised pixels to plain views. It runs on the device, in the run's precision."""

        @torch.no_grad()
        def applied(views: Tensor) -> Tensor:
            with self.accelerator.autocast():
                return function(self._normalize(views.to(self.accelerator.device))).float()

        return applied

    @cached_property
    def _normalize(self) -> Normalize:
        settings = self.reader.settings
        return Normalize(settings.image_mean, settings.image_std).to(self.accelerator.device)
