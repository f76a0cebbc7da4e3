"""The `data.*` settings, and the augmentation settings that objectives share."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PositiveFloat, model_validator

from ..settings import Settings, ShareRange, auto, setting

SAMPLE = "sample:fashion-mnist"
FROM_PYTHON = "python:dataset"  # stands in the saved recipe for a data set that `train` was handed


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Location = Annotated[str, Field(min_length=1)]
Locations = Annotated[
    list[Location], BeforeValidator(_listed), PlainSerializer(lambda places: places[0] if len(places) == 1 else places)
]


class DataSettings(Settings):
    train: Locations = setting(
        [SAMPLE], "One or more folders, archives, shards, tables, file lists or Hub data sets.", min_length=1
    )
    weights: list[PositiveFloat] = setting([], "How often each of `data.train` is drawn. Default: by its size.")
    eval: Location | None = setting(
        None, "Labelled images to score on. Default: the validation or test split of `data.train`."
    )
    split: str | None = setting(None, "The split to train on. Default: train.")
    eval_split: str | None = setting(None, "The split to score on. Default: validation, or else test.")
    config: str | None = setting(None, "The configuration of a Hub data set.")
    revision: str | None = setting(None, "The branch, tag or commit of a Hub data set.")
    image_column: str | None = setting(None, "The column of images or files. Default: found by its type or name.")
    label_column: str | None = setting(None, "The column of labels. Default: found by its type or name.")

    holdout: float = setting(0.0, "Share of the training images to keep out of training and score on.", ge=0, lt=1)
    holdout_seed: int = setting(0, "Decides which images are held out.", ge=0)
    group_column: str | None = setting(None, "A column, such as the patient, whose groups are held out whole.")

    streaming: bool = setting(False, "Read Hub data sets, Parquet and tar shards in sequence, with no index or copy.")
    shuffle_buffer: int = setting(1000, "Images that each reader of a stream shuffles at a time.", ge=1)
    num_readers: int = auto(1, "Readers among which a stream's shards are shared.", ge=1)
    reader_turn: int = auto(1, "Images that a stream takes from one reader before it turns to the next.", ge=1)

    num_channels: int = auto(3, "Channels that the model takes. Grey images count as 3.", ge=1)
    high_precision: bool = auto(False, "Keep pixels as floats, not as 8-bit numbers.")
    intensity_window: tuple[float, float] | None = setting(
        None, "The stored values that become 0 and 1; those outside are clipped. Default: the type's whole range."
    )
    image_mean: Annotated[list[float], BeforeValidator(_listed)] = auto([0.5] * 3, "Mean of each channel, once scaled.")
    image_std: Annotated[list[PositiveFloat], BeforeValidator(_listed)] = auto([0.5] * 3, "Each channel's deviation.")
    native_crop: bool = setting(False, "Cut windows of `model.image_size` pixels from images, and do not shrink them.")
    max_pixels: int = setting(100_000_000, "Larger images count as unreadable, and are never decoded.", ge=1)
    max_unreadable: float = setting(0.05, "Stop past this share of unreadable images, if ten or more.", ge=0, le=1)

    knn_bank_size: int = setting(5000, "The most labelled images that vote in the kNN score.", ge=1)
    knn_query_size: int = setting(1000, "The most images that the kNN score classifies.", ge=1)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(f"weights needs one number for each of the {len(self.train)} sources in data.train")
        if self.holdout and (self.eval or self.eval_split):
            raise ValueError("holdout makes an evaluation set, so it cannot go with eval or eval_split")
        if self.intensity_window and self.intensity_window[0] >= self.intensity_window[1]:
            raise ValueError("intensity_window needs two different numbers, the smaller first")
        return self

    @property
    def is_plain_rgb(self) -> bool:
        """Whether stock image processors and colour adjustments apply."""
        return self.num_channels == 3 and not self.high_precision and self.intensity_window is None


class AugmentationSettings(Settings):
    crop_scale: ShareRange = auto((0.3, 1.0), "Share of an image's area in its random crop; `1 1` is no crop.")
    horizontal_flip: bool = setting(False, "Mirror half of the images.")
    color_distortion: float = setting(
        0.0, "Strength of colour jitter, which comes with random greyscale; 0 is off.", ge=0, le=2.5
    )
    gaussian_blur: bool = setting(False, "Blur half of the images.")
