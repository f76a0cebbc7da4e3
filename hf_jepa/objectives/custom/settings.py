"""The `objective.*` settings of a method of the user's own: only those of its views."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from ...data.augmentation_settings import AugmentationSettings
from ...data.settings import DataSettings
from ...errors import UsageError
from ...training.settings import TrainingSettings
from ..model_settings import ModelSettings
from ..settings import Budget, ObjectiveSettings

if TYPE_CHECKING:
    from ...training.objective import Objective


class CustomSettings(AugmentationSettings, ObjectiveSettings):
    title = "Custom"
    media = None
    summary = "Its objective is the author's own, and no part of hf_jepa."
    cpu_grid = 8
    cpu_steps = 1500

    name: Literal["custom"] = "custom"

    _make: Callable[[Any], "Objective"] | None = None

    @classmethod
    def in_place_of(cls, given: ObjectiveSettings) -> "CustomSettings":
        values = {"name": "custom"} | {key: value for key, value in given if given.is_set(key)}
        if others := sorted(values.keys() - cls.model_fields.keys()) or ["name"] * (values["name"] != "custom"):
            raise UsageError(f"objective.{others[0]} is for a built-in method, and this run has its own. Leave it out.")
        return cls.model_validate(values)

    def make_with(self, make: Callable[[Any], "Objective"] | None) -> None:
        if make is None:
            raise UsageError("This run's objective came from Python. Pass it again: train(recipe, objective=...).")
        if not callable(make) or (hasattr(make, "state_dict") and not isinstance(make, type)):
            raise UsageError("`objective` is built by the run. Pass its class, or a function of `Parts` that makes it.")
        self._make = make

    @property
    def compares_samples(self) -> bool:
        return getattr(getattr(self._make, "func", self._make), "compares_samples", False)  # of a class or its partial

    def prefer(self, training: TrainingSettings, model: ModelSettings, budget: Budget) -> None:
        training.fill(optim="adamw" if model.init_from else "muon")

    def resolve(self, model: ModelSettings, data: DataSettings) -> None:
        self.fill(crop_scale=(0.3, 1.0))
        self.resolve_views(model.image_size, data)

    def build(self, model: ModelSettings, data: DataSettings) -> "Objective":
        from .parts import build_custom

        assert self._make is not None
        return build_custom(self._make, self, model, data)
