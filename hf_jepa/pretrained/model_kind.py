"""All that depends on the `model_type` of a saved model: how it is loaded, exported and shown in a card."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForImageClassification

from ..backbones.backbone import Backbone, TrainableBackbone
from ..data.settings import DataSettings, Media
from ..hub.card import CardIntro
from ..hub.files import RUN_ID_KEY
from ..hub.usage import Readout, encoder_usage
from ..models.dual_encoder import text_model_class
from .loading import from_pretrained, load_model

Config = dict[str, Any]  # the contents of a config.json
CLASSIFIER_NAMES = ("ForImageClassification", "ForVideoClassification", "ClipClassifier")
PARENT_EXTRAS = "extras"  # its name among an objective's exports


class ParentExtras(nn.Module):
    """A parent's config, and its tensors outside the encoder, such as a pooler or a text tower. They never change.

    It is a module so that checkpoints hold it, and a resumed run needs no parent. `config` is plain JSON: the parent's
    config under "stock", and the shape of each tensor under "shapes".
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = config
        self.weights = nn.ParameterList(map(torch.zeros, config["shapes"].values())).requires_grad_(False)

    @classmethod
    def of(cls, stock_config: dict[str, Any], tensors: Mapping[str, Tensor]) -> "ParentExtras":
        weights = {name: each for name, each in tensors.items() if each.is_floating_point() and each.numel()}
        extras = cls({"stock": stock_config, "shapes": {name: list(each.shape) for name, each in weights.items()}})
        for own, stored in zip(extras.weights, weights.values(), strict=True):
            own.copy_(stored)
        return extras

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(self.config["shapes"], self.weights, strict=True))


@dataclass(frozen=True)
class Alignment:
    """The weights that join a vision tower to a text tower."""

    tensors: dict[str, Tensor]  # by their names in a `JepaDualEncoder`
    slow_frames: int = 0
    time_pooling: str | None = None  # if its image encoder reads the frames of clips


@dataclass(frozen=True, kw_only=True)
class ParentModels:
    """The parts of a saved model that a run can start from, loaded into classes that it can train."""

    encoder: Any
    predictor: Any = None
    alignment: Alignment | None = None  # if it has a text tower
    tokenizer: Any = None  # the whole model, if it is a slot tokenizer
    extras: ParentExtras | None = None  # the rest of a stock model
    processor: dict[str, Any] = field(default_factory=dict)  # the settings of its image or video processor
    left_out: list[str] = field(default_factory=list)  # the names of its unused parts, for the printed plan


@dataclass(frozen=True)
class ModelKind:
    """How one `model_type` is loaded, exported and described. This base class suits any stock vision encoder."""

    model_class: str = ""  # the name of the class that `AutoModel` gives
    classifier_class: str = ""
    backbone: type[Backbone] = Backbone  # the wrapper for the loaded encoder
    files: tuple[str, ...] = ()  # extra files in an export of this kind, such as its remote code
    takes_any_size: bool = False  # whether its class fits its positions to each input unasked

    has_text_tower: ClassVar[bool] = False
    aligns_text: ClassVar[bool] = False  # It embeds pixels and sentences in one space.
    decodes: ClassVar[bool] = False  # It decodes images from slots.
    generates: ClassVar[bool] = False  # It generates images of a given class.
    subject: ClassVar[str] = "An encoder"  # the opening words of its model card

    @property
    def can_be_parent(self) -> bool:
        return issubclass(self.backbone, TrainableBackbone)

    def media(self, config: Config) -> Media:
        return "image"

    def is_our_export(self, config: Config) -> bool:
        """Whether hf_jepa exported the model, in which case its processor records how training read the pixels."""
        return RUN_ID_KEY in config

    def load(self, name: str, config: Config) -> Any:
        """Load what inference needs of the model: of a stock one with several towers, only that for vision."""
        model = from_pretrained(AutoModel, name)
        return getattr(model, "vision_model", model)

    def is_classifier(self, config: Config) -> bool:
        return any(part in str(name) for part in CLASSIFIER_NAMES for name in config.get("architectures") or ())

    def load_classifier(self, name: str, config: Config) -> Any:
        """Load a classifier with its head. Its `base_model` is the encoder."""
        return from_pretrained(AutoModelForImageClassification, name)

    def encoder_in(self, model: Any) -> Any:
        """Return the vision encoder inside a model that `load` returned."""
        return model

    def load_processor(self, name: str, config: Config) -> Any:
        return AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def text_config(self, name: str, config: Config) -> Any:
        """Return the config of the model's text encoder, for when `objective.text_model` names this model."""
        return AutoConfig.from_pretrained(name, trust_remote_code=False)

    def load_text_model(self, name: str, config: Config) -> Any:
        return load_model(text_model_class(self.text_config(name, config)), name)

    def check_parent(self, config: Config) -> None:
        """Raise if a run cannot start from this config. It is called before the weights are downloaded."""

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        return ParentModels(encoder=load_model(AutoModel, str(folder)))

    def exported_type(self, config: Any) -> str:
        """The model type under which a trained model of this kind is saved."""
        return config.model_type

    def export(self, model: Any, others: dict[str, Any], is_trained: bool) -> tuple[Any, dict[str, Tensor]]:
        """Return the config and weights to save. Models that these include are removed from `others`."""
        config = copy.deepcopy(model.config)
        config.update({"architectures": [type(model).__name__], "dtype": "float32"})
        return config, model.state_dict()

    def export_like_parent(self, encoder: Any, extras: ParentExtras) -> tuple[Any, dict[str, Tensor]]:
        """Return the config and weights of the parent of these `extras`, with `encoder` in place of its own."""
        raise NotImplementedError

    def record_pixels(self, config: Any, image_size: int, data: DataSettings) -> None:
        """Note in an export's `config` how its images are prepared, for a library that does not read processors."""

    def auto_classes(self, model: Any) -> Mapping[str, str]:
        """Return the export's `auto_map`: the name of the remote-code class that each `Auto` class loads."""
        return {"AutoConfig": f"{self.model_class}Config", "AutoModel": self.model_class} if self.files else {}

    def card_intro(self, media: Media, is_classifier: bool, is_self_supervised: bool) -> CardIntro:
        """Return the opening words and the tags of the model card."""
        if is_classifier:
            return CardIntro(f"{media} classifier", self.subject, "trained on labels", f"{media}-classification")
        task = "image-feature-extraction" if media == "image" else "feature-extraction"
        if not is_self_supervised:
            return CardIntro(f"{media} encoder", self.subject, "trained", task)
        tags = ("jepa", "self-supervised-learning")
        return CardIntro(f"{media} encoder", self.subject, "pretrained without labels", task, tags)

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        """Python code that uses an export. `model` is its name as a string literal."""
        return encoder_usage(model, data, readout, is_classifier, has_remote_code=bool(self.files))
