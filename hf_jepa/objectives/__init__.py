"""The training methods, by `objective.name`. Only their settings are imported here, which needs no torch."""

from .ijepa.settings import IJepaSettings
from .settings import ObjectiveSettings

OBJECTIVES: dict[str, type[ObjectiveSettings]] = {"ijepa": IJepaSettings}
DEFAULT_OBJECTIVE = "ijepa"
