"""The training methods, by `objective.name`. Only their settings are imported here, which needs no torch."""

from .ijepa.settings import IJepaSettings
from .settings import ObjectiveSettings
from .vjepa.settings import VJepaSettings

OBJECTIVES: dict[str, type[ObjectiveSettings]] = {"ijepa": IJepaSettings, "vjepa": VJepaSettings}
DEFAULT_OBJECTIVE = "ijepa"
