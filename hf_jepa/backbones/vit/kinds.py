"""The kinds of saved model that hold one ViT: I-JEPA, ViT, DINOv2, V-JEPA 2, and our own two."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoVideoProcessor, VJEPA2VideoProcessor

from ...common.errors import UsageError
from ...data.settings import DataSettings, Media
from ...hub.files import CONFIG_FILE, PREDICTOR_FOLDER
from ...hub.usage import encoder_usage
from ...models import layouts
from ...models.encoder import JepaEncoder, JepaEncoderConfig
from ...models.predictor import JepaPredictor, JepaPredictorConfig
from ...models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ...models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
from ..loading import from_pretrained, read_json
from ..model_kind import Config, ModelKind, ParentModels
from ..weights import load_strictly, read_weights
from .stock_formats import PLACEHOLDER_KEY, own_encoder, own_predictor_config, picked, stock_config

# Parts of stock models that lie outside the encoder. They are named in the plan, and are no error.
HEADS = ("pooler", "classifier", "pre_logits", "embeddings.mask_token")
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
    prefix: str  # the prefix of those names in a classifier
    has_class_token: bool = False

    can_be_parent = True
    subject = "A vision transformer"

    def load(self, name: str, config: Config) -> Any:
        if self.is_our_export(config) and not self.has_class_token:
            return from_pretrained(JepaEncoder, name)
        return super().load(name, config)

    def check_parent(self, config: Config) -> None:
        own_encoder(config)

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        encoder_class, own_config = own_encoder(config)
        tensors = {key.removeprefix(self.prefix): value for key, value in read_weights(folder).items()}
        left_out = [head for head in HEADS if _take(tensors, head)]
        inside = _take(tensors, "predictor") if self.model_type == "vjepa2" else {}
        encoder = load_strictly(encoder_class, own_config, self.layout, tensors, name)
        predictor = _predictor(folder, config, own_config, inside, f"the predictor of {name}")
        return ParentModels(encoder=encoder, predictor=predictor, left_out=left_out)

    def exported_type(self, config: Any) -> str:
        if not config.is_stock:
            return config.model_type
        return "dinov2" if config.layer_scale else "vit" if config.class_token else "ijepa"

    def export(self, model: Any, others: dict[str, Any], is_trained: bool) -> tuple[Any, dict[str, Tensor]]:
        encoder = model.base_model
        own, is_vjepa2 = dict(encoder.state_dict()), self.model_type == "vjepa2"
        if own.pop("embeddings.whitener", None) is not None:
            embeddings = encoder.embeddings
            own["embeddings.projection.weight"] = embeddings.matrix().view_as(embeddings.projection.weight)
        tensors = self.layout.to_stored(own)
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

    def usage(self, model: str, data: DataSettings, image_size: int, is_classifier: bool = False) -> str:
        return encoder_usage(model, data, image_size, is_classifier, bool(self.files), self.has_class_token)


class VideoVitKind(VitKind):
    def media(self, config: Config) -> Media:
        return "video"

    def load(self, name: str, config: Config) -> Any:
        """Load the model as a `JepaVideoEncoder`, as the stock class gets positions wrong at another resolution."""
        return from_pretrained(JepaVideoEncoder, name, config=own_encoder(config)[1])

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
