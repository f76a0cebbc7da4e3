"""Writing models so that plain transformers loads them."""

import copy
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL.Image import Resampling
from safetensors.torch import save_file
from torch import Tensor
from transformers import BitImageProcessor, VJEPA2VideoProcessor
from transformers.utils import logging

from .. import models
from ..data.settings import RECORDED_VIDEO_KEYS, DataSettings
from . import stock
from .files import OBJECTIVE_KEY, OWN_VIDEO_TYPE, POOLED_CODE, RUN_ID_KEY, VIDEO_CODE, WEIGHTS_FILE

MASK_TOKENS = "predictor.embeddings.mask_tokens"
# By model type: the remote code that goes into the export, and where its classes are.
REMOTE_CODE = {
    "ijepa": ((POOLED_CODE,), {"AutoModel": "modeling_pooled_ijepa.PooledIJepaModel"}),
    OWN_VIDEO_TYPE: (
        VIDEO_CODE,
        {"AutoConfig": "video_encoder.JepaVideoEncoderConfig", "AutoModel": "video_encoder.JepaVideoEncoder"},
    ),
}


def export_models(
    by_subfolder: Mapping[str, Any], folder: Path, run_id: str, objective: str, is_trained: bool = True
) -> None:
    """The encoder as a stock class where one can represent it, and all else under our own model types."""
    others = dict(by_subfolder)
    encoder = others.pop("")
    kind = stock.model_type_of(encoder.config)
    if kind == OWN_VIDEO_TYPE:
        config, tensors = copy.deepcopy(encoder.config), stock.KINDS[kind][1].to_stored(encoder.state_dict())
        config.update({"architectures": [type(encoder).__name__], "dtype": "float32"})
    else:
        config, tensors = stock.as_stock(encoder, others.pop("predictor") if kind == "vjepa2" else None)
    if kind == "vjepa2" and is_trained and not config.pred_mask_token_per_group:
        # The first mask token is the trained one, and the stock predictor reads the second.
        tensors[MASK_TOKENS] = tensors[MASK_TOKENS][:1].expand_as(tensors[MASK_TOKENS])

    code, auto_map = REMOTE_CODE.get(kind, ((), {}))
    config.update({RUN_ID_KEY: run_id, OBJECTIVE_KEY: objective} | ({"auto_map": auto_map} if auto_map else {}))
    config.save_pretrained(folder)
    _save_tensors(tensors, folder / WEIGHTS_FILE)
    for name in code:
        shutil.copyfile(Path(models.__file__).with_name(name), folder / name)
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


def _save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Copied, because safetensors refuses the parts of one fused matrix.
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    save_file(copies, path, metadata={"format": "pt"})


@contextmanager
def no_progress_bars() -> Iterator[None]:
    were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            logging.enable_progress_bar()
