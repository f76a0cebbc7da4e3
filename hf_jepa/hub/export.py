"""Writing models so that plain transformers loads them."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL.Image import Resampling
from transformers import BitImageProcessor, IJepaConfig, PreTrainedModel
from transformers.utils import logging

from ..data.settings import DataSettings
from ..models import modeling_pooled_ijepa
from ..models.encoder import JepaEncoder, JepaEncoderConfig
from .files import RUN_ID_KEY

_SHARED_KEYS = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "layer_norm_eps",
    "image_size",
    "patch_size",
    "num_channels",
    "patch_initializer_range",  # so that the untrained baseline can be built again
)


def export_model(model: PreTrainedModel, folder: Path, run_id: str) -> None:
    """As a stock class where one can represent it, otherwise under our own model type."""
    with no_progress_bars():
        model.save_pretrained(folder)
    if isinstance(model, JepaEncoder):
        # The weights are already under their stock names.
        _stock_config(model.config, run_id).save_pretrained(folder)
        shutil.copyfile(modeling_pooled_ijepa.__file__, folder / Path(modeling_pooled_ijepa.__file__).name)


def export_processor(folder: Path, image_size: int, data: DataSettings) -> None:
    # Bit's processor rather than ViT's, which cannot resize the short side and crop in transformers 4.
    BitImageProcessor(
        size={"shortest_edge": image_size},
        crop_size={"height": image_size, "width": image_size},
        resample=Resampling.BICUBIC,
        image_mean=data.image_mean,
        image_std=data.image_std,
        do_resize=not data.native_crop,
        do_convert_rgb=data.num_channels == 3,
        # The processor ignores these. They record how the pixels were read.
        high_precision=data.high_precision,
        intensity_window=data.intensity_window,
    ).save_pretrained(folder)


def _stock_config(config: JepaEncoderConfig, run_id: str) -> IJepaConfig:
    return IJepaConfig(
        **{key: getattr(config, key) for key in _SHARED_KEYS},
        architectures=["IJepaModel"],
        dtype="float32",
        auto_map={"AutoModel": "modeling_pooled_ijepa.PooledIJepaModel"},
        **{RUN_ID_KEY: run_id},
    )


@contextmanager
def no_progress_bars() -> Iterator[None]:
    were_on = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_on:
            logging.enable_progress_bar()
