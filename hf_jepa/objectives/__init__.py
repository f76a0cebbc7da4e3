"""The training methods, by `objective.name`. Only their settings are imported here, which needs no torch."""

from collections.abc import Collection, Sequence

from .adapt import AdaptSettings
from .classify import ClassifySettings
from .contrastive import ContrastiveSettings
from .distill import DistillSettings
from .jepa import IJepaSettings, VJepaSettings
from .lejepa import LeJepaSettings
from .prior import PriorSettings
from .settings import ObjectiveSettings
from .slots import SlotsSettings

OBJECTIVES: dict[str, type[ObjectiveSettings]] = {
    "lejepa": LeJepaSettings,
    "ijepa": IJepaSettings,
    "vjepa": VJepaSettings,
    "classify": ClassifySettings,
    "contrastive": ContrastiveSettings,
    "slots": SlotsSettings,
    "prior": PriorSettings,
    "adapt": AdaptSettings,
    "distill": DistillSettings,
}


def unnamed_objective(
    keys: Collection[str], candidates: Sequence[str] = ("lejepa", "ijepa", "adapt", "distill")
) -> str:
    """Choose the objective for a run that names none: the first of `candidates` that has all the given `keys`."""
    return next((name for name in candidates if OBJECTIVES[name].model_fields.keys() >= set(keys)), "lejepa")


def objective_after(
    parents_objective: str | None, is_vit: bool, is_video: bool, has_videos: bool, given: ObjectiveSettings
) -> ObjectiveSettings:
    """The settings of a run that names no objective, and starts from a model that `parents_objective` trained.

    A download is adapted. An encoder that hf_jepa pretrained goes on with LeJEPA if that trained it or it is no ViT,
    and otherwise with I-JEPA. If the data `has_videos`, a video model goes on with V-JEPA and any other with LeJEPA.
    """
    values = {key: value for key, value in given if given.is_set(key)}
    first = "ijepa" if is_vit and parents_objective != "lejepa" else "lejepa"
    if has_videos:
        first = "vjepa" if is_video else "lejepa"
    first = "adapt" if parents_objective in (None, "adapt", "distill") else first
    return OBJECTIVES[unnamed_objective(values, (first, "ijepa", "lejepa", "adapt", "distill"))](**values)
