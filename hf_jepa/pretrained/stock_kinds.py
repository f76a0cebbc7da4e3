"""The kinds of saved model that a run trains in the class of another library."""

import copy
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModel, AutoModelForImageClassification, BitImageProcessor

from ..backbones.stock.timm_backbone import Timm, import_timm
from ..common.errors import UsageError
from ..data.resizing import Resizing
from ..data.settings import DataSettings
from .loading import from_pretrained, loading
from .model_kind import Config, ModelKind, ParentModels
from .processor import processor_for


@dataclass(frozen=True)
class ConvNetKind(ModelKind):
    subject = "A convolutional network"

    def load_parent(self, folder: Path, config: Config, name: str) -> ParentModels:
        with loading(f"the weights of {name}"):
            encoder = self.load(str(folder), config)
        if damaged := [key for key, tensor in encoder.state_dict().items() if not tensor.isfinite().all()]:
            raise UsageError(f"The weights of {name} are not finite, such as {damaged[0]}.")
        return ParentModels(encoder=encoder, left_out=(["classifier"] if self.is_classifier(config) else []))


@dataclass(frozen=True)
class TimmKind(ConvNetKind):
    """A model in timm's format. Its export is one that both timm and transformers read."""

    subject = "A timm model"

    def is_classifier(self, config: Config) -> bool:
        return config.get("num_classes", 0) > 0

    def check_parent(self, config: Config) -> None:
        import_timm()

    def load(self, name: str, config: Config) -> Any:
        return self._as_ours(self._load_stock(name, config), is_classifier=False)

    def load_classifier(self, name: str, config: Config) -> Any:
        return self._as_ours(self._load_stock(name, config), is_classifier=True)

    def _load_stock(self, name: str, config: Config) -> Any:
        """Load it in the class that takes every saved weight, so that none is reported as unused."""
        import_timm()
        auto_class = AutoModelForImageClassification if self.is_classifier(config) else AutoModel
        # timm may save this argument, which transformers then gives twice.
        arguments = {key: value for key, value in (config.get("model_args") or {}).items() if key != "num_classes"}
        return from_pretrained(auto_class, name, model_args=arguments)

    def _as_ours(self, stock: Any, is_classifier: bool) -> Any:
        config, stored = copy.deepcopy(stock.config), stock.timm_model.state_dict()
        config.num_channels, _, config.image_size = _input_of(config.pretrained_cfg)["input_size"]
        if not is_classifier:
            config.id2label, config.label2id = {}, {}
        model = Timm.new_classifier(config) if is_classifier else Timm.new_encoder(config)
        network = model.base_model.timm_model
        network.load_state_dict({key: stored[key] for key in network.state_dict()})
        return model.eval()

    def load_processor(self, name: str, config: Config) -> Any:
        """Return a processor of transformers. timm's own can neither change its size nor say what it does."""
        if self.is_our_export(config):
            return BitImageProcessor.from_pretrained(name)
        given = _input_of(config.get("pretrained_cfg", {}))
        size = given["input_size"][-1]
        interpolation = "bilinear" if given["interpolation"] == "bilinear" else "bicubic"
        resizing = Resizing(math.floor(size / given["crop_pct"]) / size, given["crop_mode"] == "squash", interpolation)
        statistics = {"image_mean": list(given["mean"]), "image_std": list(given["std"])}
        return BitImageProcessor(**resizing.processor_settings(size), crop_size=size, **statistics)

    def export(self, model: Any, others: dict[str, Any], is_trained: bool) -> tuple[Any, dict[str, Tensor]]:
        config, network = copy.deepcopy(model.config), model.base_model.timm_model
        name = self.model_class if model is model.base_model else self.classifier_class
        config.update({"architectures": [name], "dtype": "float32", "num_features": network.num_features})
        return config, network.state_dict()

    def record_pixels(self, config: Any, image_size: int, data: DataSettings) -> None:
        resizing = data.resizing
        # For a local folder in timm's format, `AutoImageProcessor` reads this file instead of the processor's own.
        config.update(json.loads(processor_for(image_size, data).to_json_string()))
        config.pretrained_cfg = config.pretrained_cfg | {
            "input_size": [data.num_channels, image_size, image_size],
            "mean": data.image_mean,
            "std": data.image_std,
            "interpolation": resizing.interpolation,
            "crop_mode": "squash" if resizing.squashes else "center",
            "crop_pct": math.floor(1e6 * image_size / resizing.side_for(image_size)) / 1e6,  # timm rounds sides down.
        }


def _input_of(pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    return import_timm().data.resolve_data_config(pretrained_cfg=pretrained_cfg or {"crop_mode": "center"})
