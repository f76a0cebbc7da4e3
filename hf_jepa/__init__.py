"""Pretrain JEPA encoders on your own data and publish them as transformers models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from .common.version import __version__ as __version__

__all__ = [
    "Anomalies",
    "Clock",
    "Draws",
    "Embeddings",
    "Interrupted",
    "JepaDualEncoder",
    "JepaEncoder",
    "JepaEncoderConfig",
    "JepaError",
    "JepaForImageClassification",
    "JepaForVideoClassification",
    "JepaPredictor",
    "JepaPredictorConfig",
    "JepaSlotPrior",
    "JepaSlotTokenizer",
    "JepaVideoEncoder",
    "JepaVideoEncoderConfig",
    "JepaVideoPredictor",
    "JepaVideoPredictorConfig",
    "Loss",
    "Masks",
    "Match",
    "Objective",
    "ParameterGroup",
    "Parts",
    "Predictions",
    "Recipe",
    "Sample",
    "Trainer",
    "UsageError",
    "anomalies",
    "embed",
    "embed_text",
    "evaluate",
    "export",
    "generate",
    "predict",
    "search",
    "segment",
    "select",
    "train",
]

# Imported on first use, so that `hf-jepa --help` and a mistyped flag do not wait for torch.
_MODULES = {
    "Anomalies": "commands.anomalies",
    "Clock": "training.objective",
    "Draws": "data.rng",
    "Embeddings": "commands.embed",
    "Interrupted": "training.interruption",
    "JepaDualEncoder": "models.dual_encoder",
    "JepaEncoder": "models.encoder",
    "JepaEncoderConfig": "models.encoder",
    "JepaError": "common.errors",
    "JepaForImageClassification": "models.classifiers",
    "JepaForVideoClassification": "models.classifiers",
    "JepaPredictor": "models.predictor",
    "JepaPredictorConfig": "models.predictor",
    "JepaSlotPrior": "models.slot_prior",
    "JepaSlotTokenizer": "models.slot_tokenizer",
    "JepaVideoEncoder": "models.video_encoder",
    "JepaVideoEncoderConfig": "models.video_encoder",
    "JepaVideoPredictor": "models.video_predictor",
    "JepaVideoPredictorConfig": "models.video_predictor",
    "Loss": "training.objective",
    "Masks": "commands.segment",
    "Match": "commands.search",
    "Objective": "training.objective",
    "ParameterGroup": "training.objective",
    "Parts": "objectives.custom.parts",
    "Predictions": "commands.predict",
    "Recipe": "recipe.schema",
    "Sample": "data.loading",
    "Trainer": "training.trainer",
    "UsageError": "common.errors",
    "anomalies": "commands.anomalies",
    "embed": "commands.embed",
    "embed_text": "commands.embed",
    "evaluate": "commands.evaluate",
    "export": "commands.export",
    "generate": "commands.generate",
    "predict": "commands.predict",
    "search": "commands.search",
    "segment": "commands.segment",
    "select": "commands.select",
    "train": "run.train",
}

if TYPE_CHECKING:
    from .commands.anomalies import Anomalies, anomalies
    from .commands.embed import Embeddings, embed, embed_text
    from .commands.evaluate import evaluate
    from .commands.export import export
    from .commands.generate import generate
    from .commands.predict import Predictions, predict
    from .commands.search import Match, search
    from .commands.segment import Masks, segment
    from .commands.select import select
    from .common.errors import JepaError, UsageError
    from .data.loading import Sample
    from .data.rng import Draws
    from .models.classifiers import JepaForImageClassification, JepaForVideoClassification
    from .models.dual_encoder import JepaDualEncoder
    from .models.encoder import JepaEncoder, JepaEncoderConfig
    from .models.predictor import JepaPredictor, JepaPredictorConfig
    from .models.slot_prior import JepaSlotPrior
    from .models.slot_tokenizer import JepaSlotTokenizer
    from .models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
    from .models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
    from .objectives.custom.parts import Parts
    from .recipe.schema import Recipe
    from .run.train import train
    from .training.interruption import Interrupted
    from .training.objective import Clock, Loss, Objective, ParameterGroup
    from .training.trainer import Trainer


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


# For the same reason, our models and our pipeline are registered only once transformers is there to take them.
register_post_import_hook(lambda _: import_module(f"{__name__}.pretrained.registration"), "transformers")
register_post_import_hook(lambda _: import_module(f"{__name__}.commands.video_pipeline"), "transformers.pipelines")
