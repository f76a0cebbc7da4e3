"""The `data.*` settings, and the augmentation settings that objectives share."""

from pydantic import PositiveFloat

from ..settings import Settings, ShareRange, auto, setting

SAMPLE = "sample:fashion-mnist"


class DataSettings(Settings):
    train: str = setting(SAMPLE, "An image folder, or a `datasets` data set by Hub id or path.", min_length=1)
    eval: str | None = setting(
        None,
        "Labelled images to score on. Default: the validation or test split of `data.train`.",
        min_length=1,
    )
    image_column: str | None = setting(None, "The column of images. Default: found by its type.")
    label_column: str | None = setting(None, "The column of labels. Default: found by its type.")
    image_mean: list[float] = auto([0.5] * 3, "Mean of each channel, on a scale of 0 to 1.")
    image_std: list[PositiveFloat] = auto([0.5] * 3, "Standard deviation of each channel.")
    knn_bank_size: int = setting(5000, "The most labelled images that vote in the kNN score.", ge=1)
    knn_query_size: int = setting(1000, "The most images that the kNN score classifies.", ge=1)


class AugmentationSettings(Settings):
    crop_scale: ShareRange = auto((0.3, 1.0), "Share of an image's area in its random crop; `1 1` is no crop.")
    horizontal_flip: bool = setting(False, "Mirror half of the images.")
    color_distortion: float = setting(
        0.0, "Strength of colour jitter, which comes with random greyscale; 0 is off.", ge=0, le=2.5
    )
    gaussian_blur: bool = setting(False, "Blur half of the images.")
