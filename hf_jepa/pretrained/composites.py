"""The kinds of saved model that hold a ViT beside other networks of ours: dual encoders, slot tokenizers and priors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModel, AutoVideoProcessor

from ..data.settings import DataSettings, Media
from ..hub import usage
from ..hub.card import CardIntro
from ..hub.usage import Readout
from ..models.dual_encoder import JepaDualEncoder
from ..models.slot_tokenizer import JepaSlotTokenizer
from ..models.video_encoder import JepaVideoEncoderConfig
from .loading import load_model
from .model_kind import Alignment, Config, ModelKind, ParentModels
from .two_towers import TEXT_TOWER, VISION_TOWER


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
        return "video" if config["vision_config"]["model_type"] == JepaVideoEncoderConfig.model_type else "image"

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
        return ParentModels(encoder=model.vision_model, alignment=Alignment(joins, model.config.slow_frames))

    def auto_classes(self, model: Any) -> Mapping[str, str]:
        return {**super().auto_classes(model), "AutoModelForZeroShotImageClassification": self.model_class}

    def card_intro(self, media: Media, is_classifier: bool, is_self_supervised: bool) -> CardIntro:
        task = "zero-shot-image-classification" if media == "image" else "feature-extraction"
        subject = "A vision transformer and a text encoder"
        return CardIntro(f"{media}-text encoder", subject, "trained on captions", task, ("contrastive-learning",))

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        return usage.dual_usage(model, data.is_video)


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
