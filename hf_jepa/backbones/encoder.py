"""A saved vision encoder, ours or anyone's, with the way that it wants its images."""

import copy
import inspect
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModel
from transformers.image_utils import SizeDict

from ..common.errors import UsageError, first_line
from ..data.reading import ImageReader
from ..data.settings import DataSettings
from ..data.transforms import Normalize, evaluation_view
from ..hub.files import OWN_IMAGE_TYPE, RUN_ID_KEY
from ..models.encoder import JepaEncoder
from .quiet import no_progress_bars
from .weights import check_loaded

JOINED_LAYERS = 4


@dataclass(frozen=True)
class Preparation:
    """From what the reader gives to one input. Apart from the model, because loader workers get a copy."""

    reader: ImageReader
    processor: Any = None  # None for our exports, whose pixels a stock processor may not be able to read

    @cached_property
    def _normalize(self) -> Normalize:
        return Normalize(self.reader.settings.image_mean, self.reader.settings.image_std)

    def view(self, image: Tensor) -> Tensor:
        """Before normalisation."""
        if self.processor is None:
            return evaluation_view(image, self.reader.image_size)
        options = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
        return self.processor(image, return_tensors="pt", **options)["pixel_values"][0]

    def __call__(self, image: Tensor) -> Tensor:
        if self.processor is None:
            return self._normalize(self.view(image))
        return self.processor(image, return_tensors="pt", input_data_format="channels_first")["pixel_values"][0]


@dataclass(frozen=True)
class Encoder:
    model: Any
    prepare: Preparation
    options: dict[str, Any]  # for the model's forward
    dual: Any = None  # the dual encoder whose vision tower `model` is, if any

    @classmethod
    def load(
        cls,
        name: str,
        stored_config: dict[str, Any],
        settings: DataSettings,
        image_size: int | None,
        device: torch.device,
    ) -> "Encoder":
        """Never runs a repository's own code."""
        is_ours = RUN_ID_KEY in stored_config
        model_class = JepaEncoder if is_ours and stored_config["model_type"] in ("ijepa", OWN_IMAGE_TYPE) else AutoModel
        try:
            with no_progress_bars():
                processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
                options = {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False}
                model, report = model_class.from_pretrained(name, **options)
        except Exception as error:
            raise UsageError(f"Cannot load {name} as a vision encoder: {first_line(error)}") from error
        check_loaded(name, report)
        model = getattr(model, "vision_model", model).to(device).eval()
        check_image_size(image_size, getattr(model.config, "patch_size", 1))
        if is_ours:
            return cls(model, Preparation(_own_reader(processor, settings, image_size)), _resizing(model, image_size))
        try:
            encoder = cls._stock(model, processor, settings, image_size)
            encoder(encoder.prepare(torch.zeros(3, 64, 96, dtype=torch.uint8))[None])
        except Exception as error:  # Better now than after the data has been opened and half read.
            raise UsageError(f"Cannot use {name} as an image encoder: {first_line(error)}") from error
        return encoder

    @classmethod
    def within(cls, name: str, whole: Any, settings: DataSettings, image_size: int | None) -> "Encoder":
        """The encoder in one of our composite models."""
        check_image_size(image_size, whole.base_model.config.patch_size)
        dual = whole if hasattr(whole, "embed_pixels") else None
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        return cls(whole.base_model, Preparation(_own_reader(processor, settings, image_size)), {}, dual)

    @classmethod
    def _stock(cls, model: Any, processor: Any, settings: DataSettings, image_size: int | None) -> "Encoder":
        if image_size is not None:
            size, crop = dict(processor.size), dict(processor.crop_size or {}) if processor.do_center_crop else {}
            before = crop.get("height") or size.get("height") or size["shortest_edge"]
            processor.size = SizeDict(**{key: round(side * image_size / before) for key, side in size.items()})
            if crop:
                processor.crop_size = SizeDict(height=image_size, width=image_size)
        prepare = Preparation(
            ImageReader(settings.model_copy(update={"num_channels": 3, "high_precision": False})), processor
        )
        wide, tall = (prepare(torch.zeros(3, *shape, dtype=torch.uint8)).shape[1:] for shape in ((64, 96), (96, 64)))
        if wide != tall:  # Images of different shapes cannot share a batch.
            processor.do_center_crop, processor.crop_size = True, SizeDict(height=min(wide), width=min(wide))
        if model.config.model_type == "vit_mae":
            model.config.mask_ratio = 0.0  # A masked autoencoder hides patches even when it is not training.
        return cls(model, prepare, _resizing(model, image_size))

    def untrained(self) -> "Encoder":
        twin = untrained_twin(self.dual or self.model)
        return replace(self, model=twin.vision_model, dual=twin) if self.dual else replace(self, model=twin)

    @property
    def batch_size(self) -> int:
        """Unless the user gives one."""
        return 64

    @property
    def image_size(self) -> int:
        reader = self.prepare.reader
        return reader.image_size or self.prepare(torch.zeros(3, 64, 64, dtype=torch.uint8)).shape[-1]

    def tokens(self, pixel_values: Tensor) -> Tensor:
        """(batch, cells, width)"""
        return self(pixel_values, "dense").flatten(1, 2)

    @staticmethod
    def check_finite(features: Tensor) -> None:
        if not features.isfinite().all():
            raise UsageError("The model's features are not finite. Its weights are damaged, or its training diverged.")

    @torch.no_grad()
    def __call__(self, pixel_values: Tensor, pooling: str = "mean") -> Tensor:
        """(batch, width), or (batch, rows, columns, width) for `dense`."""
        pixel_values = pixel_values.to(self.model.device)
        if pooling == "aligned":
            self.check_finite(vectors := self.dual.embed_pixels(pixel_values))
            return vectors
        options = dict(self.options)
        if self.model.config.model_type == "vit_mae":  # It sorts the patches by this noise.
            cells = pixel_values[0, 0].numel() // self.model.config.patch_size**2
            options["noise"] = torch.arange(cells, device=self.model.device).expand(len(pixel_values), -1)
        output = self.model(pixel_values=pixel_values, output_hidden_states=pooling == "last4", **options)
        self.check_finite(output.last_hidden_state)
        if pooling == "cls":
            if output.last_hidden_state[0].numel() == self._grid(output.last_hidden_state, pixel_values)[0].numel():
                raise UsageError("This model has no class token. Use --pooling mean.")
            return output.last_hidden_state[:, 0]
        if pooling == "last4":
            # The last of them is `last_hidden_state`, and the others are normalised like it.
            norm = getattr(self.model, "layernorm", nn.Identity())
            earlier = output.hidden_states[1:][-JOINED_LAYERS:-1]
            layers = [norm(layer) if layer.shape == output.last_hidden_state.shape else layer for layer in earlier]
            return torch.cat(
                [self._grid(layer, pixel_values).mean((1, 2)) for layer in (*layers, output.last_hidden_state)], dim=1
            )
        grid = self._grid(output.last_hidden_state, pixel_values)
        return grid if pooling == "dense" else grid.mean((1, 2))

    def _grid(self, states: Tensor, pixel_values: Tensor) -> Tensor:
        """The patches' features alone, without class and register tokens."""
        if states.ndim == 4:  # a convolutional network
            return states.permute(0, 2, 3, 1)
        if (patch := getattr(self.model.config, "patch_size", None)) is None:
            side = math.isqrt(states.shape[1])
            return states[:, -side * side :].unflatten(1, (side, side))
        rows, columns = (side // (patch if isinstance(patch, int) else patch[0]) for side in pixel_values.shape[-2:])
        while rows * columns > states.shape[1] and rows > 1:  # a hierarchy that merges patches, such as Swin
            rows, columns = (rows + 1) // 2, (columns + 1) // 2
        return states[:, -rows * columns :].unflatten(1, (rows, columns))


def untrained_twin(model: Any) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return type(model)(copy.deepcopy(model.config)).to(model.device).eval()


def check_image_size(image_size: int | None, patch: Any) -> None:
    if image_size is not None and isinstance(patch, int) and (image_size < patch or image_size % patch):
        raise UsageError(f"image_size {image_size} must be a multiple of the model's patch size, {patch}.")


def _resizing(model: Any, image_size: int | None) -> dict[str, Any]:
    must_be_asked = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return {"interpolate_pos_encoding": True} if image_size is not None and must_be_asked else {}


def _own_reader(processor: Any, settings: DataSettings, image_size: int | None) -> ImageReader:
    recorded = {
        "num_channels": len(processor.image_mean),
        "high_precision": getattr(processor, "high_precision", False),
        "intensity_window": getattr(processor, "intensity_window", None),
        "native_crop": not processor.do_resize,
        "image_mean": list(processor.image_mean),
        "image_std": list(processor.image_std),
    }
    return ImageReader(settings.model_copy(update=recorded), image_size or processor.crop_size["height"])
