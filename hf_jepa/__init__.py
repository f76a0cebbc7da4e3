"""Pretrain JEPA encoders on your own data and publish them as transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

__all__ = [
    "Clock",
    "Interrupted",
    "JepaEncoder",
    "JepaEncoderConfig",
    "JepaPredictor",
    "JepaPredictorConfig",
    "Loss",
    "Objective",
    "Recipe",
    "Trainer",
    "UsageError",
    "embed",
    "evaluate",
    "train",
]

# Imported on first use, so that `hf-jepa --help` and a mistyped flag do not wait for torch.
_MODULES = {
    "Clock": "training.objective",
    "Interrupted": "training.interruption",
    "JepaEncoder": "models.encoder",
    "JepaEncoderConfig": "models.encoder",
    "JepaPredictor": "models.predictor",
    "JepaPredictorConfig": "models.predictor",
    "Loss": "training.objective",
    "Objective": "training.objective",
    "Recipe": "recipe",
    "Trainer": "training.trainer",
    "UsageError": "errors",
    "embed": "commands.embed",
    "evaluate": "commands.evaluate",
    "train": "run",
}

if TYPE_CHECKING:
    from .commands.embed import embed
    from .commands.evaluate import evaluate
    from .errors import UsageError
    from .models.encoder import JepaEncoder, JepaEncoderConfig
    from .models.predictor import JepaPredictor, JepaPredictorConfig
    from .recipe import Recipe
    from .run import train
    from .training.interruption import Interrupted
    from .training.objective import Clock, Loss, Objective
    from .training.trainer import Trainer


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
