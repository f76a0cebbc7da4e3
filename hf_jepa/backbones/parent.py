"""The model that `model.init_from` names, as our own classes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from torch import Tensor
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from ..common.errors import UsageError, first_line
from ..common.settings import Settings
from ..hub.client import HUB_ERRORS, with_retries
from ..hub.files import (
    CARD_FILE,
    CONFIG_FILE,
    JOINT_PROCESSOR_FILE,
    OBJECTIVE_KEY,
    PREDICTOR_FOLDER,
    PROCESSOR_FILE,
    SLOTS_TYPE,
    VIDEO_PROCESSOR_FILE,
)
from ..hub.lineage import Lineage
from ..models import layouts
from ..models.predictor import JepaPredictor, JepaPredictorConfig
from ..models.slot_tokenizer import JepaSlotTokenizer
from ..models.video_predictor import JepaVideoPredictor, JepaVideoPredictorConfig
from .aligned import ALIGNED_CLASSES, Alignment, open_aligned
from .places import model_place
from .vit import stock_formats as stock
from .weights import PICKLED_FILE, load_whole, read_weights, strictly

# Parts of stock models that lie outside the encoder. They are named in the plan, and are no error.
HEADS = ("pooler", "classifier", "pre_logits", "embeddings.mask_token")
OTHER_CLASSES = ALIGNED_CLASSES | {SLOTS_TYPE: JepaSlotTokenizer.__name__}  # than stock.KINDS
PREDICTORS = {
    JepaPredictorConfig.model_type: (JepaPredictor, JepaPredictorConfig),
    JepaVideoPredictorConfig.model_type: (JepaVideoPredictor, JepaVideoPredictorConfig),
}


@dataclass(frozen=True)
class Parent:
    name: str
    encoder: Any
    predictor: Any  # None if it has none
    processor: dict[str, Any]
    left_out: list[str]
    lineage: Lineage
    objective: str | None  # its name, if hf_jepa trained it
    alignment: Alignment | None = None  # with a text tower, if it has one
    tokenizer: Any = None  # the whole model, if it is a slot tokenizer

    @classmethod
    def open(cls, name: str) -> "Parent":
        name = model_place(name)
        hub_id = None if Path(name).is_dir() else name
        folder = _download(name, [CONFIG_FILE]) if hub_id else Path(name)
        stored_config = _read_json(folder / CONFIG_FILE, name)
        if (kind := stored_config.get("model_type")) not in (*stock.KINDS, *OTHER_CLASSES):
            raise UsageError(
                f"A run can start from I-JEPA, V-JEPA 2, ViT, DINOv2 and CLIP models, and from our exports other "
                f"than a prior; {name} is {kind}."
            )
        predictor = alignment = tokenizer = None
        left_out: list[str] = []
        try:
            if kind in stock.KINDS:
                stock.own_encoder(stored_config)  # to refuse it before the download
            if hub_id:
                _download_weights(name)
            if kind in ALIGNED_CLASSES:
                encoder, alignment = open_aligned(folder, stored_config, name)
            elif kind == SLOTS_TYPE:
                tokenizer = load_whole(JepaSlotTokenizer, str(folder))
                encoder, predictor = tokenizer.encoder, tokenizer.predictor
            else:
                encoder, predictor, left_out = _encoder_and_predictor(folder, stored_config, name)
        except UsageError:
            raise
        except (ValueError, TypeError, KeyError, RuntimeError, ArithmeticError) as error:
            raise UsageError(f"Cannot start from {name}, because of its config: {first_line(error)}") from error
        processor = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD} if kind == "clip" else {}
        processor |= _processor(folder, hasattr(encoder.config, "num_frames"), name)
        lineage = Lineage.read(folder, OTHER_CLASSES.get(kind) or stock.KINDS[kind].encoder_class, hub_id)
        objective = stored_config.get(OBJECTIVE_KEY)
        return cls(name, encoder, predictor, processor, left_out, lineage, objective, alignment, tokenizer)

    @property
    def is_video(self) -> bool:
        return hasattr(self.encoder.config, "num_frames")

    def impose(self, settings: Settings, section: str, values: dict[str, Any]) -> None:
        """Set what the weights dictate, and refuse any other value that the user gave."""
        settings.fill(**values)
        if others := [key for key, value in values.items() if getattr(settings, key) != value]:
            lines = [f"  {section}{key} is {getattr(settings, key)}, and there {values[key]}" for key in others]
            raise UsageError("\n".join([f"These settings do not fit {self.name}:", *lines, "Leave them out."]))


def _encoder_and_predictor(folder: Path, stored_config: dict[str, Any], name: str) -> tuple[Any, Any, list[str]]:
    """With the parts that are neither."""
    kind = stored_config["model_type"]
    _, _, layout, prefix = stock.KINDS[kind]
    encoder_class, config = stock.own_encoder(stored_config)
    tensors = {key.removeprefix(prefix): value for key, value in read_weights(folder).items()}
    left_out = [head for head in HEADS if _take(tensors, head)]
    in_predictor = _take(tensors, "predictor") if kind == "vjepa2" else {}
    encoder = strictly(encoder_class, config, layout, tensors, name)
    return encoder, _predictor(folder, stored_config, config, in_predictor, f"the predictor of {name}"), left_out


def _processor(folder: Path, is_video: bool, title: str) -> dict[str, Any]:
    file, part = (VIDEO_PROCESSOR_FILE, "video_processor") if is_video else (PROCESSOR_FILE, "image_processor")
    if (folder / file).exists():
        return _read_json(folder / file, title)
    joint = folder / JOINT_PROCESSOR_FILE
    return _read_json(joint, title).get(part, {}) if joint.exists() else {}


def _take(tensors: dict[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name: tensors.pop(name) for name in list(tensors) if f"{name}.".startswith(f"{part}.")}


def _predictor(folder: Path, stored_config: dict[str, Any], encoder: Any, inside: dict[str, Tensor], title: str) -> Any:
    if inside:
        config = stock.own_predictor_config(stored_config, encoder)
        predictor = strictly(JepaVideoPredictor, config, layouts.VJEPA2_PREDICTOR, inside, title)
        return predictor if config.num_hidden_layers and not stored_config.get(stock.PLACEHOLDER_KEY) else None
    if not (folder / PREDICTOR_FOLDER).exists():
        return None
    values = _read_json(folder / PREDICTOR_FOLDER / CONFIG_FILE, title)
    model_class, config_class = PREDICTORS[values["model_type"]]
    if values["encoder_hidden_size"] != encoder.hidden_size:
        raise UsageError(f"{PREDICTOR_FOLDER}/ is for an encoder {values['encoder_hidden_size']} wide, so not {title}.")
    return strictly(model_class, config_class(**values), layouts.OWN, read_weights(folder / PREDICTOR_FOLDER), title)


def _read_json(path: Path, title: str) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError as error:
        raise UsageError(f"{title} has no {path.name}. Give the folder of a transformers model.") from error
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read {path.name} of {title}: {first_line(error)}") from error


def _download_weights(repo_id: str) -> None:
    wanted = ["model*.safetensors*", PROCESSOR_FILE, VIDEO_PROCESSOR_FILE, JOINT_PROCESSOR_FILE]
    wanted += [CARD_FILE, f"{PREDICTOR_FOLDER}/*"]
    if not any(_download(repo_id, wanted).glob("*.safetensors")):
        _download(repo_id, [PICKLED_FILE])


def _download(repo_id: str, patterns: list[str]) -> Path:
    try:
        return Path(with_retries(lambda: snapshot_download(repo_id, allow_patterns=patterns)))
    except HUB_ERRORS as error:
        raise UsageError(f"{repo_id} is no folder, and cannot be had from the Hub: {first_line(error)}") from error
