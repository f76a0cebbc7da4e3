"""Pretrain JEPA encoders on your own data and publish them as transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

__version__ = "0.1.0"

__all__ = [
    "Clock",
    "Interrupted",
    "JepaDualEncoder",
    "JepaDualEncoderConfig",
    "JepaEncoder",
    "JepaEncoderConfig",
    "JepaForImageClassification",
    "JepaForVideoClassification",
    "JepaPredictor",
    "JepaPredictorConfig",
    "JepaSlotPrior",
    "JepaSlotPriorConfig",
    "JepaSlotTokenizer",
    "JepaSlotTokenizerConfig",
    "JepaVideoEncoder",
    "JepaVideoEncoderConfig",
    "JepaVideoPredictor",
    "JepaVideoPredictorConfig",
    "Loss",
    "Objective",
    "Recipe",
    "Trainer",
    "UsageError",
    "embed",
    "embed_text",
    "evaluate",
    "generate",
    "train",
]

# Imported on first use, so that `hf-jepa --help` and a mistyped flag do not wait for torch.
_MODULES = {
    "Clock": "training.objective",
    "Interrupted": "training.interruption",
    "JepaDualEncoder": "models.dual_encoder",
    "JepaDualEncoderConfig": "models.dual_encoder",
    "JepaEncoder": "models.encoder",
    "JepaEncoderConfig": "models.encoder",
    "JepaForImageClassification": "models.classifiers",
    "JepaForVideoClassification": "models.classifiers",
    "JepaPredictor": "models.predictor",
    "JepaPredictorConfig": "models.predictor",
    "JepaSlotPrior": "models.slot_prior",
    "JepaSlotPriorConfig": "models.slot_prior",
    "JepaSlotTokenizer": "models.slot_tokenizer",
    "JepaSlotTokenizerConfig": "models.slot_tokenizer",
    "JepaVideoEncoder": "models.video_encoder",
    "JepaVideoEncoderConfig": "models.video_encoder",
    "JepaVideoPredictor": "models.video_predictor",
    "JepaVideoPredictorConfig": "models.video_predictor",
    "Loss": "training.objective",
    "Objective": "training.objective",
    "Recipe": "recipe",
    "Trainer": "training.trainer",
    "UsageError": "errors",
    "embed": "commands.embed",
    "embed_text": "commands.embed_text",
    "evaluate": "commands.evaluate",
    "generate": "commands.generate",
    "train": "run",
}

if TYPE_CHECKING:
    from .commands.embed import embed
    from .commands.embed_text import embed_text
    from .commands.evaluate import evaluate
    from .commands.generate import generate
    from .errors import UsageError
    from .models.classifiers import JepaForImageClassification, JepaForVideoClassification
    from .models.dual_encoder import JepaDualEncoder, JepaDualEncoderConfig
    from .models.encoder import JepaEncoder, JepaEncoderConfig
    from .models.predictor import JepaPredictor, JepaPredictorConfig
    from .models.slot_prior import JepaSlotPrior, JepaSlotPriorConfig
    from .models.slot_tokenizer import JepaSlotTokenizer, JepaSlotTokenizerConfig
    from .models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
    from .models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
    from .recipe import Recipe
    from .run import train
    from .training.interruption import Interrupted
    from .training.objective import Clock, Loss, Objective
    from .training.trainer import Trainer


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


# For the same reason, our models and our pipeline are registered only once transformers is there to take them.
register_post_import_hook(lambda _: import_module(f"{__name__}.registration"), "transformers")
register_post_import_hook(lambda _: import_module(f"{__name__}.video_pipeline"), "transformers.pipelines")
