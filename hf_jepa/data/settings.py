"""The `data.*` settings."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, PlainSerializer, PositiveFloat, PositiveInt, model_validator

from ..common.errors import HoldsVideos, UsageError
from ..common.settings import Settings, auto, listed, setting
from .resizing import PLAIN_RESIZING, Resizing

SAMPLE = "sample:fashion-mnist"
VIDEO_SAMPLE = "sample:moving-fashion"
ONE_KIND = "Images were expected, because of --data.media or the other data. A command reads only one kind."
FOR_VIDEOS = "is for videos, and the data is images. If its folders hold frames, pass --data.media video."
FROM_PYTHON = "python:dataset"  # stands in the saved recipe for a data set that `train` was handed
OFF = "off"  # as `data.label_column` and the like; "none" on the command line means the default


Media = Literal["image", "video"]
LabelType = Literal["multiclass", "multilabel", "regression"]
FRAME_SAMPLING_KEYS = ("frame_rate", "frame_stride", "spread_frames")  # the ways to choose a clip's frames
VIDEO_KEYS = (*FRAME_SAMPLING_KEYS, "frame_folders", "folder_frame_rate", "chunk_seconds")
CAPTION_KEYS = ("caption_column", "verb_column", "noun_column", "relevance", "sentences")
IMAGE_KEYS = ("num_channels", "bands", "high_precision", "native_crop", "cache_dir", "temporary_cache")
RECORDED_VIDEO_KEYS = (*FRAME_SAMPLING_KEYS, "folder_frame_rate", "intensity_window")  # in an export


Opened = TypeVar("Opened")
Location = Annotated[str, Field(min_length=1)]
MaskValue = Annotated[str, Field(pattern=r"^(-?\d{1,9}|#[0-9a-fA-F]{6}|off)$")]
Locations = Annotated[
    list[Location], BeforeValidator(listed), PlainSerializer(lambda places: places[0] if len(places) == 1 else places)
]


class DataSettings(Settings):
    train: Locations = setting(
        [SAMPLE],
        "Training data: one or more folders, archives, shards, tables, file lists or Hub data sets.",
        min_length=1,
    )
    weights: list[PositiveFloat] = setting(
        [], "Sampling weight of each source in `data.train`. Default: proportional to its size."
    )
    eval: Location | None = setting(
        None, "Labelled data to evaluate on. Default: the validation or test split of `data.train`."
    )
    split: str | None = setting(None, "The split to train on. Default: train.")
    eval_split: str | None = setting(None, "The split to evaluate on. Default: validation, or else test.")
    config: str | None = setting(None, "The configuration of a Hub data set.")
    revision: str | None = setting(None, "The branch, tag or commit of a Hub data set.")
    image_column: str | None = setting(
        None, "The column of images, videos or files. Default: found by its type or name."
    )
    label_column: str | None = setting(
        None,
        "The column of labels, several columns of 0 and 1 joined by commas, or `off` to use no labels. Default: found "
        "by its type or name.",
    )
    label_type: LabelType = auto(
        "multiclass", "Whether a sample's label is one class (multiclass), a set of tags (multilabel) or a number."
    )
    ignore_index: Annotated[list[MaskValue], BeforeValidator(listed)] = setting(
        [],
        "Values, or colours such as '#000000', of unlabelled pixels in masks, or `off` to score every pixel. Default: "
        "255, where it lies beside small class numbers.",
    )
    mask_name: str | None = setting(
        None,
        "A part of the paths of the masks to use, or their column, or `off` to take no files for masks.",
        min_length=1,
    )
    root: Location | None = setting(
        None, "The folder that a table's file paths are relative to. Default: the folder of the table."
    )

    caption_column: str | None = setting(None, "The column of captions. Default: found by its name.")
    verb_column: str | None = setting(
        None, "The column of verb classes, which grade relevance in text retrieval. Default: found by its name."
    )
    noun_column: str | None = setting(
        None, "The column of noun classes, which grade relevance in text retrieval. Default: found by its name."
    )
    relevance: Location | None = setting(
        None, "A `.npy` matrix for text retrieval: the relevance of each sentence to each evaluation sample."
    )
    sentences: Location | None = setting(
        None, "A file of candidate sentences for text retrieval. Default: the distinct captions."
    )

    media: Media = auto(
        "image",
        "Whether the data is images or videos. Default: what the model or objective takes, or what most files are.",
    )
    frame_rate: float | None = auto(None, "Frames to sample for each second of video.", gt=0, le=10_000)
    frame_stride: int | None = setting(
        None, "Sample every Nth frame of a video, instead of using `data.frame_rate`.", ge=1, le=100_000
    )
    spans: bool = auto(
        False, "Read only the part of a video between its row's start and end. On if a table has such columns."
    )
    spread_frames: bool = auto(
        False, "Spread a clip's frames evenly over its whole video or span, instead of using `data.frame_rate`."
    )
    chunk_seconds: float = setting(
        15.0, "Seconds in each file of a video that is stored as a folder of numbered chunks.", gt=0
    )
    frame_folders: bool = setting(
        True, "Read each folder of images as the frames of one video. Otherwise each image is its own sample."
    )
    folder_frame_rate: float = setting(
        30.0, "Frames per second of videos that are stored as images or arrays.", gt=0, le=10_000
    )

    holdout: float = auto(0.0, "Fraction of the training images to hold out for evaluation.", ge=0, lt=1)
    holdout_seed: int = setting(0, "Random seed that chooses the held-out images.", ge=0)
    group_column: str | None = setting(
        None,
        "A column, such as a patient id, whose groups are never split between fitting and scoring, or `off` for no "
        "groups. Default: each video, folder of frames and set of copies is a group.",
    )

    streaming: bool = setting(
        False, "Stream Hub data sets, Parquet and tar shards in sequence, with no index or local copy."
    )
    shuffle_buffer: int = setting(1000, "Size of the shuffle buffer of each reader of a stream, in images.", ge=1)
    num_readers: int = auto(1, "Number of readers that a stream's shards are divided among.", ge=1)
    reader_turn: int = auto(
        1, "Number of consecutive images that a stream takes from one reader before moving to the next.", ge=1
    )

    num_channels: int = auto(3, "Number of input channels of the model. Greyscale images count as 3.", ge=1)
    bands: Annotated[list[PositiveInt], BeforeValidator(listed)] = setting(
        [],
        "The channels to read from each file, counted from 1. A pretrained RGB model takes the first three as red, "
        "green and blue. Default: all, in their stored order.",
    )
    high_precision: bool = auto(False, "Keep pixels as floats, not as 8-bit integers.")
    intensity_window: tuple[float, float] | None = setting(
        None,
        "The stored pixel values that map to 0 and 1; those outside are clipped. Default: the dtype's whole range.",
    )
    image_mean: Annotated[list[float], BeforeValidator(listed)] = auto(
        [0.5] * 3, "Mean of each channel for normalisation, after pixels are scaled to 0-1."
    )
    image_std: Annotated[list[PositiveFloat], BeforeValidator(listed)] = auto(
        [0.5] * 3, "Standard deviation of each channel for normalisation, after pixels are scaled to 0-1."
    )
    native_crop: bool = setting(
        False, "Crop windows of `model.image_size` pixels from images at full resolution, without resizing."
    )
    shrink_to: int = auto(
        0, "Downscale images and frames to this short side, in pixels, as they are decoded; 0 is off.", ge=0
    )
    cache_dir: Location | None = setting(
        None, "A folder that caches decoded, downscaled images for this and later runs."
    )
    temporary_cache: bool = auto(
        False, "Cache decoded images in a temporary folder for this run, if `data.cache_dir` is not set."
    )
    max_pixels: int = setting(
        100_000_000, "Images with more pixels than this count as unreadable, and are never decoded.", ge=1
    )
    max_unreadable: float = setting(
        0.05, "Stop the run if more than this fraction of the images, and at least ten, are unreadable.", ge=0, le=1
    )

    knn_bank_size: int = setting(
        5000, "Maximum number of labelled images that serve as neighbours in the kNN evaluation.", ge=1
    )
    knn_query_size: int = setting(1000, "Maximum number of images that the kNN evaluation classifies.", ge=1)

    _resizing: Resizing = PLAIN_RESIZING
    _reads_captions: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(f"weights needs one number for each of the {len(self.train)} sources in data.train")
        if self.holdout and (self.eval or self.eval_split):
            raise ValueError("holdout makes an evaluation set, so it cannot go with eval or eval_split")
        if self.intensity_window and self.intensity_window[0] >= self.intensity_window[1]:
            raise ValueError("intensity_window needs two different numbers, the smaller first")
        if len(set(self.bands)) < len(self.bands):
            raise ValueError("bands names a channel twice")
        if self.bands and self.is_set("num_channels") and len(self.bands) not in (1, self.num_channels):
            raise ValueError(f"bands names {len(self.bands)} channels, and num_channels is {self.num_channels}")
        if self.native_crop and (self.cache_dir or self.temporary_cache):
            raise ValueError("native_crop keeps images at their size, so it cannot go with a cache")
        if len(paces := [key for key in FRAME_SAMPLING_KEYS if getattr(self, key)]) > 1:
            raise ValueError(f"{paces[0]} and {paces[1]} are both given; choose one")
        if self.relevance and self.holdout:
            raise ValueError("relevance is for the rows of an evaluation set, so it cannot go with holdout")
        return self

    def expect_captions(self, wanted: bool, user: str) -> None:
        """Set whether captions are read, before the data is opened. `user` names the method or command in errors."""
        if not wanted and (ignored := self.changed(CAPTION_KEYS)):
            raise UsageError(f"data.{ignored[0]} does not apply to {user}, which reads no captions.")
        self._reads_captions = wanted

    def expect(self, media: Media, user: str) -> None:
        """Set `media`, and refuse the settings of the other kind. `user` names the method or model in errors."""
        self.fill(media=media)
        if self.media != media:
            raise UsageError(f"data.media is {self.media}, but {user} takes {media}s.")
        if ignored := self.changed(IMAGE_KEYS if self.is_video else VIDEO_KEYS):
            raise UsageError(f"data.{ignored[0]} does not apply to {user}, which takes {media}s.")
        if self.is_video:
            self.fill(train=[VIDEO_SAMPLE], num_channels=3, high_precision=False)

    def opened_as_either(self, open_data: Callable[[], Opened], user: str, advice: str = ONE_KIND) -> Opened:
        """Call `open_data` for images, and again for videos if it finds those. That sets `media`, if nothing has.

        `user` names the method or command in errors, and `advice` ends the one for videos where images must be.
        """
        if self.is_set("media"):
            self.expect(self.media, user)
        try:
            opened = open_data()
        except HoldsVideos as error:
            if self.is_set("media"):
                raise HoldsVideos(f"{error} {advice}") from error
            self.expect("video", user)
            return open_data()
        if not self.is_video and (ignored := self.changed(VIDEO_KEYS)):
            raise UsageError(f"data.{ignored[0]} {FOR_VIDEOS}")
        self.fill(media="image")
        return opened

    def check_shrinking(self, image_size: int) -> None:
        if self.shrink_to and self.native_crop:
            raise UsageError("data.native_crop keeps images at their size, so it cannot go with shrink_to.")
        if 0 < self.shrink_to < image_size:
            raise UsageError(
                f"data.shrink_to is {self.shrink_to}, which is less than the model's image_size, {image_size}. "
                f"Try --data.shrink_to {2 * image_size}."
            )

    def check_outside(self, cache: Path, key: str) -> None:
        """Refuse a cache folder inside the data, because a later run would take its files for data."""
        for place in filter(None, [*self.train, self.eval]):
            if cache.resolve().is_relative_to(Path(place).expanduser().resolve()):
                raise UsageError(f"The cache, {cache}, is inside {place}. Choose another {key}.")

    def read_videos_like(self, processor: Mapping[str, Any]) -> None:
        """Copy the video settings that an exported model's processor recorded, except those that the user set."""
        recorded = {key: processor[key] for key in RECORDED_VIDEO_KEYS if processor.get(key)}
        if self.has_frame_sampling:
            recorded = {key: value for key, value in recorded.items() if key not in FRAME_SAMPLING_KEYS}
        self.fill(**{key: tuple(value) if isinstance(value, list) else value for key, value in recorded.items()})

    def resize_like(self, resizing: Resizing) -> None:
        """Take a model's rule for resizing the images that are scored. Images that keep their size need none."""
        self._resizing = PLAIN_RESIZING if self.native_crop or self.is_video else resizing

    @property
    def resizing(self) -> Resizing:
        return self._resizing

    @property
    def reads_captions(self) -> bool:
        return self._reads_captions

    @property
    def reads_spans(self) -> bool:
        return self.is_video and (self.spans or not self.is_set("spans"))

    @property
    def has_classes(self) -> bool:
        return self.label_type == "multiclass"

    @property
    def ignores_labels(self) -> bool:
        return self.label_column == OFF

    @property
    def named_label_column(self) -> str | None:
        return None if self.ignores_labels else self.label_column

    @property
    def named_group_column(self) -> str | None:
        return None if self.group_column == OFF else self.group_column

    @property
    def has_frame_sampling(self) -> bool:
        return any(getattr(self, key) for key in FRAME_SAMPLING_KEYS)

    @property
    def is_video(self) -> bool:
        return self.media == "video"

    @property
    def noun(self) -> str:
        """The word for the samples in messages: "images" or "videos"."""
        return f"{self.media}s"

    @property
    def starts_with_rgb(self) -> bool:
        """Whether the first three channels are taken for red, green and blue. Of more, only `bands` can say so."""
        return self.num_channels == 3 or len(self.bands) > 3

    @property
    def is_plain_rgb(self) -> bool:
        """Whether stock image processors and colour adjustments apply."""
        return self.num_channels == 3 and not (self.high_precision or self.intensity_window or self.bands)
