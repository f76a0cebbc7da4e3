"""The kinds of saved model that hold a ViT beside other networks: CLIP, SigLIP, dual encoders and so on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoVideoProcessor, CLIPTextModel
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..data.settings import DataSettings, Media
from ..hub import usage
from ..hub.card import CardIntro
from ..hub.usage import Readout, encoder_usage
from ..models.clip_classifier import JepaClipClassifier
from ..models.dual_encoder import JepaDualEncoder
from ..models.slot_tokenizer import JepaSlotTokenizer
from ..models.video_encoder import JepaVideoEncoderConfig
from .loading import load_model, read_weights
from .model_kind import Alignment, Config, ModelKind, ParentExtras, ParentModels
from .vit_kinds import VitKind

VISION_TOWER, TEXT_TOWER = "vision_model.", "text_model."


class _OwnComposite(ModelKind):
    def is_our_export(self, config: Config) -> bool:
        return True

    def load(self, name: str, config: Config) -> Any:
        return load_model(AutoModel, name)

    def encoder_in(self, model: Any) -> Any:
        return model.base_model


class DualKind(_OwnComposite):
    can_be_parent = has_text_tower = aligns_text = True

    def media(self, config: Config) -> Media:
        has_video_tower = config["vision_config"]["model_type"] == JepaVideoEncoderConfig.model_type
        return "video" if has_video_tower or config.get("time_pooling") else "image"

    def load_processor(self, name: str, config: Config) -> Any:
        if self.media(config) == "video":
            return AutoVideoProcessor.from_pretrained(name, trust_remote_code=False)
        return super().load_processor(name, config)

    def text_config(self, name: str, config: Config) -> Any:
        return AutoConfig.for_model(**config["text_config"])

    def load_text_model(self, name: str, config: Config) -> Any:
        return load_model(JepaDualEncoder, name).text_model

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        model = load_model(JepaDualEncoder, str(folder))
        joins = {
            key: value for key, value in model.state_dict().items() if not key.startswith((VISION_TOWER, TEXT_TOWER))
        }
        return ParentModels(
            encoder=model.vision_model, alignment=Alignment(joins, model.config.slow_frames, model.config.time_pooling)
        )

    def auto_classes(self, model: Any) -> Mapping[str, str]:
        return {**super().auto_classes(model), "AutoModelForZeroShotImageClassification": self.model_class}

    def card_intro(self, media: Media, is_classifier: bool, is_self_supervised: bool) -> CardIntro:
        task = "zero-shot-image-classification" if media == "image" else "feature-extraction"
        subject = "A vision encoder and a text encoder"
        return CardIntro(f"{media}-text encoder", subject, "trained on captions", task, ("contrastive-learning",))

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        return usage.dual_usage(model, data.is_video)


class ClipClassifierKind(_OwnComposite):
    def media(self, config: Config) -> Media:
        return "video"

    def load(self, name: str, config: Config) -> Any:
        return load_model(JepaClipClassifier, name)

    load_classifier = load

    def load_processor(self, name: str, config: Config) -> Any:
        return AutoVideoProcessor.from_pretrained(name, trust_remote_code=False)

    def auto_classes(self, model: Any) -> Mapping[str, str]:
        return {**super().auto_classes(model), "AutoModelForVideoClassification": self.model_class}


class SlotsKind(_OwnComposite):
    can_be_parent = decodes = True

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        tokenizer = load_model(JepaSlotTokenizer, str(folder))
        return ParentModels(encoder=tokenizer.encoder, predictor=tokenizer.predictor, tokenizer=tokenizer)

    def card_intro(self, media: Media, is_classifier: bool, is_self_supervised: bool) -> CardIntro:
        return CardIntro("image tokenizer", "A tokenizer and decoder", "trained on a frozen encoder", "image-to-image")

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        return usage.SLOTS.format(model=model)


class PriorKind(_OwnComposite):
    decodes = generates = True

    def card_intro(self, media: Media, is_classifier: bool, is_self_supervised: bool) -> CardIntro:
        return CardIntro("image generator", "A prior and its tokenizer", "trained", "unconditional-image-generation")

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        return usage.PRIOR.format(model=model)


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
        return ParentModels(encoder=encoder, extras=ParentExtras.of(config, stored), left_out=["its text encoder"])

    def export_like_parent(self, encoder: Any, extras: ParentExtras) -> tuple[Any, dict[str, Tensor]]:
        stock = extras.config["stock"]
        vision, tower = self.vision.export_like_parent(encoder, ParentExtras.of(_vision_config(stock), {}))
        config = AutoConfig.for_model(**stock | {"vision_config": vision.to_dict(), "vision_config_dict": None})
        config.update({"architectures": [self.model_class], "dtype": "float32"})
        return config, extras.tensors() | {VISION_TOWER + name: tensor for name, tensor in tower.items()}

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
        assert models.extras is not None
        stored = models.extras.tensors()
        joins = {key: stored[key].data for key in ("visual_projection.weight", "text_projection.weight")}
        return replace(
            models,
            alignment=Alignment(joins | {"logit_scale": stored["logit_scale"].data.view(1)}),
            processor={"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD},
            left_out=[],
        )


def _vision_config(config: Config) -> Config:
    return AutoConfig.for_model(**config).vision_config.to_dict()
