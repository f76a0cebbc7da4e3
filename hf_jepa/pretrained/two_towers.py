"""The stock models that pair a ViT with a text encoder: CLIP and SigLIP."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, CLIPTextModel
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..data.settings import DataSettings
from ..hub.card import CardIntro
from ..hub.usage import Readout, encoder_usage
from .loading import load_model
from .model_kind import Alignment, Config, ModelKind, ParentModels
from .remainder import Remainder
from .vit_kinds import VitKind
from .weights import read_weights

VISION_TOWER, TEXT_TOWER = "vision_model.", "text_model."


@dataclass(frozen=True, kw_only=True)
class TwoTowerKind(ModelKind):
    """A run trains only the vision tower. An adapted one is saved with the parent's text tower, as the parent was."""

    vision: VitKind

    can_be_parent = True
    subject = "A vision transformer"

    def check_parent(self, config: Config) -> None:
        self.vision.check_parent(_vision_config(config))

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        stored = read_weights(folder)
        tower = {key: stored.pop(key) for key in list(stored) if key.startswith(VISION_TOWER)}
        encoder, _ = self.vision.take_encoder(tower, _vision_config(config), name)
        return ParentModels(encoder=encoder, remainder=Remainder.of(config, stored), left_out=["its text encoder"])

    def export_like_parent(self, encoder: Any, remainder: Remainder) -> tuple[Any, dict[str, Tensor]]:
        stock = remainder.config["stock"]
        vision, tower = self.vision.export_like_parent(encoder, Remainder.of(_vision_config(stock), {}))
        config = AutoConfig.for_model(**stock | {"vision_config": vision.to_dict(), "vision_config_dict": None})
        config.update({"architectures": [self.model_class], "dtype": "float32"})
        return config, remainder.tensors() | {VISION_TOWER + name: tensor for name, tensor in tower.items()}

    def card_intro(self, media: Any, is_classifier: bool, is_self_supervised: bool) -> CardIntro:
        intro = super().card_intro(media, is_classifier, is_self_supervised)
        return intro._replace(caveat="Its text encoder is the parent's, and fits only an unchanged vision tower.")

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        return encoder_usage(model, data, readout, tower=".vision_model")


class ClipKind(TwoTowerKind):
    has_text_tower = True

    def text_config(self, name: str, config: Config) -> Any:
        return super().text_config(name, config).text_config

    def load_text_model(self, name: str, config: Config) -> Any:
        return load_model(CLIPTextModel, name)

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        models = super().load_parent(folder, config, name)
        assert models.remainder is not None
        stored = models.remainder.tensors()
        joins = {key: stored[key].data for key in ("visual_projection.weight", "text_projection.weight")}
        return replace(
            models,
            alignment=Alignment(joins | {"logit_scale": stored["logit_scale"].data.view(1)}),
            processor={"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD},
            left_out=[],
        )


def _vision_config(config: Config) -> Config:
    return AutoConfig.for_model(**config).vision_config.to_dict()
