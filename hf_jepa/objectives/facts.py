"""What was opened and measured before a run. A method's settings are given it, and keep none of it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..common.machine import Machine
from ..data.survey import Survey
from ..data.targets import Targets
from ..evaluation.parent_trial import ParentTrial
from ..pretrained.parent import Parent
from ..pretrained.teacher import Teacher
from ..pretrained.text_tower import TextTower


class Budget(NamedTuple):
    """The length that a run was asked for, in the terms that its rules use."""

    minutes: float | None = None  # the time limit
    samples: float | None = None  # the length, if it is given in steps or epochs
    batch: int = 1  # the global batch size that is given or aimed at
    is_long: bool = False  # by the standards of a CPU
    is_smoke_test: bool = False  # whether it only tests the set-up, with too few steps to learn from
    fixed_images: int = 0  # how many images a subset can be chosen from: none of a stream or of weighted sources


@dataclass(frozen=True)
class RunFacts:
    machine: Machine
    survey: Survey
    targets: Targets = field(default_factory=lambda: Targets("multiclass", ()))  # of the training labels
    parent: Parent | None = None  # A resumed run has none, and its `files` instead.
    files: Mapping[str, str] = field(default_factory=dict)  # the `Method.files` in a resumed run's checkpoint
    trial: ParentTrial | None = None  # of the parent, for a method that `fits_to_parent`
    teacher: Teacher | None = None
    teacher_speed: float = math.inf  # images per second, on all processes together
    clip_seconds: float = 0.0  # the time that decoding a clip takes, if the run has a time limit
    text_model: TextTower | None = None
    budget: Budget = field(default_factory=Budget)

    @property
    def has_gpu(self) -> bool:
        return self.machine.has_gpu

    @property
    def images(self) -> int | None:
        """The number of training images; for a stream, only its first ones."""
        return self.survey.images or self.survey.num_available
