"""The stock processor that prepares an export's images or videos as its run did."""

from typing import Any

from transformers import BitImageProcessor, VJEPA2VideoProcessor

from ..data.settings import RECORDED_VIDEO_KEYS, DataSettings


def processor_for(image_size: int, data: DataSettings) -> Any:
    """Extra keys, which transformers ignores, record how the data was read."""
    crop_size = {"height": image_size, "width": image_size}
    shared = {"crop_size": crop_size, "image_mean": data.image_mean, "image_std": data.image_std}
    if data.is_video:
        return VJEPA2VideoProcessor(**shared, **{key: getattr(data, key) for key in RECORDED_VIDEO_KEYS})
    # Bit's processor rather than ViT's, which cannot resize the short side and crop in transformers 4.
    return BitImageProcessor(
        **shared,
        **data.resizing.processor_settings(image_size),
        **({"bands": data.bands} if data.bands else {}),
        do_resize=not data.native_crop,
        do_convert_rgb=data.num_channels == 3,
        high_precision=data.high_precision,
        intensity_window=data.intensity_window,
    )
