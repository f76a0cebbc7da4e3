"""A user-defined objective, passed to `train` in Python.

This file has its `objective.*` settings, and imports no torch.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import CpuDefaults, ObjectiveSettings

if TYPE_CHECKING:
    from ..facts import RunFacts
    from ..method import Method


class CustomSettings(AugmentationSettings, ObjectiveSettings):
    make: ClassVar[Any] = None  # what was passed to `train`

    title = "Custom"
    media = None
    takes_any_backbone = True
    summary = "Its objective is the author's own, and no part of hf_jepa."
    cpu = CpuDefaults(grid=8, steps=1500)

    name: Literal["custom"] = "custom"

    @classmethod
    def in_place_of(cls, given: ObjectiveSettings) -> "CustomSettings":
        values = {"name": "custom"} | {key: value for key, value in given if given.is_set(key)}
        others = sorted(values.keys() - cls.model_fields.keys())
        if values["name"] != "custom":
            others.append("name")
        if others:
            raise UsageError(f"objective.{others[0]} is for a built-in method, and this run has its own. Leave it out.")
        return cls.model_validate(values)

    def for_class(self, make: Any) -> "CustomSettings":
        """These settings in a subclass for the user's objective, as each built-in method has one."""
        from ...training.objective import Objective

        if make is None:
            raise UsageError("This run's objective came from Python. Pass it again: train(recipe, objective=...).")
        own: Any = make.func if isinstance(make, partial) else make
        if not (isinstance(own, type) and issubclass(own, Objective)):
            raise UsageError("`objective` is built by the run. Pass its class, or a functools.partial of that.")

        class OwnSettings(CustomSettings):
            needs_labels = own.needs_labels

            @property
            def compares_samples(self) -> bool:
                return own.compares_samples

        OwnSettings.make = staticmethod(make)
        return OwnSettings(**{key: value for key, value in self if self.is_set(key)})

    @property
    def compares_samples(self) -> bool:
        """True until the class is known, so that a resume keeps its accumulation."""
        return True

    def defaults(self, training: TrainingSettings, model: ModelSettings, facts: "RunFacts") -> None:
        training.fill(optim="adamw" if model.init_from else "muon")

    def resolve(self, model: ModelSettings, data: DataSettings, facts: "RunFacts") -> None:
        self.fill(crop_scale=(0.3, 1.0))
        self.resolve_views(model.image_size, data)

    def build(
        self, training: TrainingSettings, model: ModelSettings, data: DataSettings, facts: "RunFacts"
    ) -> "Method":
        from ...pretrained.kinds import trained_backbone
        from ..method import Method, undo_whitening
        from .parts import build_custom, parts_for

        parts = parts_for(self.for_workers(), list(facts.targets.names) if self.needs_labels else [], model, data)
        if facts.parent:  # before the user's class has it, which may copy the encoder
            undo_whitening(facts.parent, model)
            trained_backbone(parts.encoder).load_parent(facts.parent.encoder)
        return Method(build_custom(self.make, parts))
