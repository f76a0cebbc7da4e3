"""The kinds of saved model that hold one ViT: I-JEPA, ViT, DINO, a vision tower, V-JEPA 2, and our own two."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoVideoProcessor, VJEPA2VideoProcessor

from ..backbones.vit.stock_formats import (
    PLACEHOLDER_KEY,
    own_encoder,
    own_predictor_config,
    picked,
    stock_config,
    stock_type,
)
from ..common.errors import UsageError
from ..data.settings import DataSettings, Media
from ..hub.files import CLIPS_KEY, CONFIG_FILE, LABEL_TYPE_KEY, PREDICTOR_FOLDER, RUN_ID_KEY
from ..hub.usage import Readout, encoder_usage
from ..models import layouts
from ..models.classifiers import JepaForVideoClassification
from ..models.encoder import JepaEncoder, JepaEncoderConfig
from ..models.predictor import JepaPredictor, JepaPredictorConfig
from ..models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ..models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
from .loading import from_pretrained, load_strictly, read_json, read_weights
from .model_kind import Config, ModelKind, ParentExtras, ParentModels

# Parts of stock models that lie outside the encoder. They are named in the plan, and are no error.
HEADS = ("pooler", "classifier", "pre_logits", "embeddings.mask_token")
KEPT_HEADS = ("pooler", "embeddings.mask_token")  # those that `AutoModel` loads
HEAD_KEYS = (
    "id2label",
    "label2id",
    "problem_type",
    LABEL_TYPE_KEY,
    CLIPS_KEY,
    "auto_map",
)  # in a config, about parts that are not kept
MASK_TOKENS = "predictor.embeddings.mask_tokens"
PREDICTORS = {
    JepaPredictorConfig.model_type: (JepaPredictor, JepaPredictorConfig),
    JepaVideoPredictorConfig.model_type: (JepaVideoPredictor, JepaVideoPredictorConfig),
}


@dataclass(frozen=True, kw_only=True)
class VitKind(ModelKind):
    """A saved ViT. A run loads it into our own ViT class, and exports it as a stock class whenever one fits."""

    model_type: str
    layout: layouts.Layout = field(default_factory=lambda: layouts.VIT)  # the stored names of the encoder's weights
    gated_layout: layouts.Layout | None = None  # the same, for a model with gated MLPs, if they differ
    prefix: str  # the prefix of those names in a classifier, or beside a text tower
    loads_as_ours: bool = False  # whether `JepaEncoder.from_pretrained` takes it

    can_be_parent = True
    subject = "A vision transformer"

    def load(self, name: str, config: Config) -> Any:
        if self.is_our_export(config) and self.loads_as_ours:
            return from_pretrained(JepaEncoder, name)
        return super().load(name, config)

    def check_parent(self, config: Config) -> None:
        own_encoder(config)

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        tensors = {key.removeprefix(self.prefix): value for key, value in read_weights(folder).items()}
        inside = _take(tensors, "predictor") if self.model_type == "vjepa2" else {}
        encoder, heads = self.take_encoder(tensors, config, name)
        predictor = _predictor(folder, config, encoder.config, inside, f"the predictor of {name}")
        kept = {key: value for head in KEPT_HEADS for key, value in heads.get(head, {}).items()}
        extras = None if self.files else ParentExtras.of(config, kept | inside)
        return ParentModels(encoder=encoder, predictor=predictor, extras=extras, left_out=list(heads))

    def take_encoder(self, stored: dict[str, Tensor], config: Config, name: str) -> tuple[Any, dict[str, Any]]:
        """Load `stored` into our own encoder class. Returns it, and the tensors of each part that lies outside it."""
        encoder_class, own_config = own_encoder(config)
        tensors = {key.removeprefix(self.prefix): value for key, value in stored.items() if value.numel()}
        tensors.pop("embeddings.position_ids", None)  # in older files
        heads = {head: taken for head in HEADS if (taken := _take(tensors, head))}
        return load_strictly(encoder_class, own_config, self._layout(own_config), tensors, name), heads

    def _layout(self, config: Any) -> layouts.Layout:
        return (config.gated_mlp and self.gated_layout) or self.layout

    def exported_type(self, config: Any) -> str:
        return stock_type(config) or config.model_type

    def export_like_parent(self, encoder: Any, extras: ParentExtras) -> tuple[Any, dict[str, Tensor]]:
        stock = {key: value for key, value in extras.config["stock"].items() if key not in HEAD_KEYS}
        config = AutoConfig.for_model(**stock | picked(encoder.config, "image_size", "num_channels"))
        config.update({"architectures": [self.model_class], "dtype": "float32"})
        return config, self.export(encoder, {}, True)[1] | extras.tensors()

    def export(self, model: Any, others: dict[str, Any], is_trained: bool) -> tuple[Any, dict[str, Tensor]]:
        encoder = model.base_model
        own, is_vjepa2 = dict(encoder.state_dict()), self.model_type == "vjepa2"
        if own.pop("embeddings.whitener", None) is not None:
            embeddings = encoder.embeddings
            own["embeddings.projection.weight"] = embeddings.matrix().view_as(embeddings.projection.weight)
        tensors = self._layout(encoder.config).to_stored(own)
        if self.model_type == model.config.model_type:
            config = copy.deepcopy(model.config)
            config.update({"whiten_patches": False} if isinstance(config, JepaEncoderConfig) else {})
        else:  # Only `VJEPA2Model` has a place for the predictor.
            config, added = stock_config(
                model.config, self.model_type, others.pop("predictor", None) if is_vjepa2 else None
            )
            tensors |= added
        config.update({"architectures": [self.model_class], "dtype": "float32"})
        if model is not encoder:
            return self._with_head(model, config, tensors)
        if is_vjepa2 and is_trained and not config.pred_mask_token_per_group:
            # The first mask token is the trained one, and the stock predictor reads the second.
            tensors[MASK_TOKENS] = tensors[MASK_TOKENS][:1].expand_as(tensors[MASK_TOKENS])
        return config, tensors

    def _with_head(self, classifier: Any, config: Any, encoder: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        config.update(picked(classifier.config, "id2label", "label2id", "problem_type"))
        config.update(picked(classifier.config, LABEL_TYPE_KEY) if hasattr(classifier.config, LABEL_TYPE_KEY) else {})
        config.architectures = [self.classifier_class]
        if self.model_type == "vjepa2":  # The pipeline reads `num_frames`.
            config.update(picked(classifier.config, "num_pooler_layers", "num_frames"))
        inside = classifier.base_model_prefix
        head = {name: value for name, value in classifier.state_dict().items() if not name.startswith(inside)}
        return config, head | {
            self.prefix + name: value for name, value in encoder.items() if not name.startswith("pooler")
        }

    def auto_classes(self, model: Any) -> Mapping[str, str]:
        name = type(model).__name__
        if model is model.base_model:
            return {"AutoModel": "PooledIJepaModel"} if self.model_type == "ijepa" else super().auto_classes(model)
        return {**super().auto_classes(model), name.replace("Jepa", "AutoModel"): name} if self.files else {}

    def usage(self, model: str, data: DataSettings, readout: Readout, is_classifier: bool = False) -> str:
        return encoder_usage(model, data, readout, is_classifier, bool(self.files), pools_itself=self.loads_as_ours)


class VideoVitKind(VitKind):
    def media(self, config: Config) -> Media:
        return "video"

    def load(self, name: str, config: Config) -> Any:
        """Load the model as a `JepaVideoEncoder`, as the stock class gets positions wrong at another resolution."""
        return from_pretrained(JepaVideoEncoder, name, config=own_encoder(config)[1])

    def load_classifier(self, name: str, config: Config) -> Any:
        own = own_encoder(config)[1]
        own.update(picked(AutoConfig.for_model(**config), "id2label", "label2id", "problem_type", "num_pooler_layers"))
        own.update({key: config[key] for key in (RUN_ID_KEY, LABEL_TYPE_KEY) if key in config})
        return from_pretrained(JepaForVideoClassification, name, config=own)

    def export_like_parent(self, encoder: Any, extras: ParentExtras) -> tuple[Any, dict[str, Tensor]]:
        config, tensors = self.export(encoder, {}, True)
        if not (predictor := {key: each for key, each in extras.tensors().items() if key.startswith("predictor.")}):
            return config, tensors
        config.update({key: value for key, value in extras.config["stock"].items() if key.startswith("pred_")})
        config.update({PLACEHOLDER_KEY: extras.config["stock"].get(PLACEHOLDER_KEY, False)})
        return config, {key: each for key, each in tensors.items() if not key.startswith("predictor.")} | predictor

    def load_processor(self, name: str, config: Config) -> Any:
        if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
            return VJEPA2VideoProcessor(crop_size=own_encoder(config)[1].image_size)
        return AutoVideoProcessor.from_pretrained(name, trust_remote_code=False)

    def exported_type(self, config: Any) -> str:
        return "vjepa2" if config.is_stock else JepaVideoEncoderConfig.model_type


def _take(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name: tensors.pop(name) for name in list(tensors) if f"{name}.".startswith(f"{part}.")}


def _predictor(folder: Path, stored_config: dict[str, Any], encoder: Any, inside: dict[str, Tensor], title: str) -> Any:
    if inside:
        config = own_predictor_config(stored_config, encoder)
        predictor = load_strictly(JepaVideoPredictor, config, layouts.VJEPA2_PREDICTOR, inside, title)
        return predictor if config.num_hidden_layers and not stored_config.get(PLACEHOLDER_KEY) else None
    if not (folder / PREDICTOR_FOLDER).exists():
        return None
    values = read_json(folder / PREDICTOR_FOLDER / CONFIG_FILE, title)
    model_class, config_class = PREDICTORS[values["model_type"]]
    if values["encoder_hidden_size"] != encoder.hidden_size:
        raise UsageError(f"{PREDICTOR_FOLDER}/ is for an encoder {values['encoder_hidden_size']} wide, so not {title}.")
    return load_strictly(
        model_class, config_class(**values), layouts.OWN, read_weights(folder / PREDICTOR_FOLDER), title
    )
