"""The training methods, by `objective.name`. Only their settings are imported here, which needs no torch."""

from collections.abc import Collection

from .classify import ClassifySettings
from .contrastive import ContrastiveSettings
from .ijepa import IJepaSettings
from .lejepa import LeJepaSettings
from .prior import PriorSettings
from .settings import ObjectiveSettings
from .slots import SlotsSettings
from .vjepa import VJepaSettings

OBJECTIVES: dict[str, type[ObjectiveSettings]] = {
    "lejepa": LeJepaSettings,
    "ijepa": IJepaSettings,
    "vjepa": VJepaSettings,
    "classify": ClassifySettings,
    "contrastive": ContrastiveSettings,
    "slots": SlotsSettings,
    "prior": PriorSettings,
}


def unnamed_objective(keys: Collection[str], has_other_parent: bool = False) -> str:
    """Choose the objective for a run that names none.

    LeJEPA learns fastest. I-JEPA is taken for `keys` that only it has, or for a parent that LeJEPA did not train.
    """
    lejepa, ijepa = (OBJECTIVES[name].model_fields.keys() >= set(keys) for name in ("lejepa", "ijepa"))
    return "ijepa" if ijepa and (has_other_parent or not lejepa) else "lejepa"


def objective_after(parents_objective: str | None, given: ObjectiveSettings) -> ObjectiveSettings:
    """The settings of a run that names no objective, and starts from a model that `parents_objective` trained."""
    values = {key: value for key, value in given if given.is_set(key)}
    return OBJECTIVES[unnamed_objective(values, parents_objective != "lejepa")](**values)
