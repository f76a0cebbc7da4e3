"""Writing models so that plain transformers loads them."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from safetensors.torch import save_file
from torch import Tensor
from transformers import BitImageProcessor, VJEPA2VideoProcessor

from ..common.version import __version__
from ..data.settings import RECORDED_VIDEO_KEYS, DataSettings
from ..hub.files import COMPOSITE_TYPES, JOINT_PROCESSOR_FILE, OBJECTIVE_KEY, RUN_ID_KEY, VERSION_KEY, WEIGHTS_FILE
from ..hub.remote_code import export_code
from .quiet import no_progress_bars
from .vit import stock_formats as stock

MASK_TOKENS = "predictor.embeddings.mask_tokens"
VIDEO_TEXT_PROCESSOR = {
    "processor_class": "JepaVideoTextProcessor",
    "auto_map": {"AutoProcessor": "video_text_processor.JepaVideoTextProcessor"},
}


def export_models(
    by_subfolder: Mapping[str, Any], folder: Path, run_id: str, objective: str, is_trained: bool = True
) -> None:
    """The main model as a stock class where one can represent it, and all else under our own model types."""
    others = dict(by_subfolder)
    model = others.pop("")
    kind = stock.model_type_of(model.config)
    if kind in COMPOSITE_TYPES:
        config, tensors = copy.deepcopy(model.config), model.state_dict()
        config.update({"architectures": [type(model).__name__], "dtype": "float32"})
    else:
        config, tensors = stock.as_exported(model, others.pop("predictor", None) if kind == "vjepa2" else None)
    if config.architectures == ["VJEPA2Model"] and is_trained and not config.pred_mask_token_per_group:
        # The first mask token is the trained one, and the stock predictor reads the second.
        tensors[MASK_TOKENS] = tensors[MASK_TOKENS][:1].expand_as(tensors[MASK_TOKENS])

    config.update({RUN_ID_KEY: run_id, OBJECTIVE_KEY: objective, VERSION_KEY: __version__})
    folder.mkdir(parents=True, exist_ok=True)
    if auto_map := export_code(model, kind, folder):
        config.auto_map = auto_map
    config.save_pretrained(folder)
    _save_tensors(tensors, folder / WEIGHTS_FILE)
    with no_progress_bars():
        for subfolder, model in others.items():
            model.save_pretrained(folder / subfolder)


def export_processor(folder: Path, image_size: int, data: DataSettings) -> None:
    """The processors ignore the keys that are ours, which record how the data was read."""
    crop_size = {"height": image_size, "width": image_size}
    shared = {"crop_size": crop_size, "image_mean": data.image_mean, "image_std": data.image_std}
    if data.is_video:
        VJEPA2VideoProcessor(**shared, **{key: getattr(data, key) for key in RECORDED_VIDEO_KEYS}).save_pretrained(
            folder
        )
        return
    # Bit's processor rather than ViT's, which cannot resize the short side and crop in transformers 4.
    BitImageProcessor(
        **shared,
        size={"shortest_edge": image_size},
        resample=Resampling.BICUBIC,
        do_resize=not data.native_crop,
        do_convert_rgb=data.num_channels == 3,
        high_precision=data.high_precision,
        intensity_window=data.intensity_window,
    ).save_pretrained(folder)


def export_tokenizer(folder: Path, files: Mapping[str, str], is_video: bool) -> None:
    """With the processor that joins it to that of `export_processor`."""
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    joint = VIDEO_TEXT_PROCESSOR if is_video else {"processor_class": "VisionTextDualEncoderProcessor"}
    (folder / JOINT_PROCESSOR_FILE).write_text(json.dumps(joint, indent=2) + "\n")


def _save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Copied, because safetensors refuses the parts of one fused matrix.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})
