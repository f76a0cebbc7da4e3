"""A user-defined objective, passed to `train` in Python.

This file has its `objective.*` settings, and imports no torch.
"""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ...backbones.settings import ModelSettings
from ...common.errors import UsageError
from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...training.settings import TrainingSettings
from ..settings import Budget, ObjectiveSettings

if TYPE_CHECKING:
    from ...pretrained.parent import Parent
    from ...training.objective import Objective


class CustomSettings(AugmentationSettings, ObjectiveSettings):
    title = "Custom"
    media = None
    takes_any_backbone = True
    summary = "Its objective is the author's own, and no part of hf_jepa."
    cpu_grid = 8
    cpu_steps = 1500

    name: Literal["custom"] = "custom"

    _make: Any = None
    _class: Any = None

    @classmethod
    def in_place_of(cls, given: ObjectiveSettings) -> "CustomSettings":
        values = {"name": "custom"} | {key: value for key, value in given if given.is_set(key)}
        others = sorted(values.keys() - cls.model_fields.keys())
        if values["name"] != "custom":
            others.append("name")
        if others:
            raise UsageError(f"objective.{others[0]} is for a built-in method, and this run has its own. Leave it out.")
        return cls.model_validate(values)

    def make_with(self, make: Any) -> None:
        from ...training.objective import Objective

        if make is None:
            raise UsageError("This run's objective came from Python. Pass it again: train(recipe, objective=...).")
        # Its attributes decide how the data is opened, before there is an encoder to make it with.
        self._make, self._class = make, make.func if isinstance(make, partial) else make
        if not (isinstance(self._class, type) and issubclass(self._class, Objective)):
            raise UsageError("`objective` is built by the run. Pass its class, or a functools.partial of that.")

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        return self._class.needs_labels

    @property
    def compares_samples(self) -> bool:
        """Whether the loss compares samples. True until the class is known, so that a resume keeps its accumulation."""
        return self._class is None or self._class.compares_samples

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        training.fill(optim="adamw" if model.init_from else "muon")

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        self.fill(crop_scale=(0.3, 1.0))
        self.resolve_views(model.image_size, data)

    def build(self, model: ModelSettings, data: DataSettings) -> "Objective":
        from .parts import build_custom, parts_for

        return build_custom(self._make, parts_for(self, self.classes, model, data))

    def build_on(self, parent: "Parent", model: ModelSettings, data: DataSettings) -> "Objective":
        """Build the objective on a parent. The weights are loaded first, as the user's class may copy the encoder."""
        from ...pretrained.kinds import trained_backbone
        from ..parent_weights import undo_whitening
        from .parts import build_custom, parts_for

        undo_whitening(parent, model)
        parts = parts_for(self, self.classes, model, data)
        trained_backbone(parts.encoder).load_parent(parent.encoder)
        return build_custom(self._make, parts)
