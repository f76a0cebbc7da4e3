"""The `data.*` settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PositiveFloat, model_validator

from ..common.errors import UsageError
from ..common.settings import Settings, auto, listed, setting

SAMPLE = "sample:fashion-mnist"
VIDEO_SAMPLE = "sample:moving-fashion"
FROM_PYTHON = "python:dataset"  # stands in the saved recipe for a data set that `train` was handed


Media = Literal["image", "video"]
PACE_KEYS = ("frame_rate", "frame_stride", "spread_frames")  # the ways to choose a clip's frames
VIDEO_KEYS = (*PACE_KEYS, "frame_folders", "folder_frame_rate", "chunk_seconds")
CAPTION_KEYS = ("caption_column", "verb_column", "noun_column", "relevance", "sentences")
IMAGE_KEYS = ("num_channels", "high_precision", "native_crop", "cache_dir", "temporary_cache")
RECORDED_VIDEO_KEYS = (*PACE_KEYS, "folder_frame_rate", "intensity_window")  # in an export


Location = Annotated[str, Field(min_length=1)]
Locations = Annotated[
    list[Location], BeforeValidator(listed), PlainSerializer(lambda places: places[0] if len(places) == 1 else places)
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
    image_column: str | None = setting(
        None, "The column of images, videos or files. Default: found by its type or name."
    )
    label_column: str | None = setting(None, "The column of labels. Default: found by its type or name.")
    root: Location | None = setting(None, "The folder in which a table's files lie. Default: the table's own.")

    caption_column: str | None = setting(None, "The column of captions. Default: found by its name.")
    verb_column: str | None = setting(None, "The column of verb classes, for relevance. Default: found by its name.")
    noun_column: str | None = setting(None, "The column of noun classes, for relevance. Default: found by its name.")
    relevance: Location | None = setting(None, "A `.npy` array: each sentence's relevance to each held-out sample.")
    sentences: Location | None = setting(None, "A list of the sentences to retrieve. Default: the distinct captions.")

    media: Media = auto("image", "What the data holds. The objective decides, or if it takes both, the data.")
    frame_rate: float | None = auto(None, "Frames of a clip for each second of video.", gt=0, le=10_000)
    frame_stride: int | None = setting(None, "Take every so-manyth frame, in place of a rate.", ge=1, le=100_000)
    spans: bool = auto(False, "Read only the part of a video between its row's `start` and `end`. On with captions.")
    spread_frames: bool = auto(False, "Spread a clip's frames over its whole video or span, in place of a rate.")
    chunk_seconds: float = setting(15.0, "Length of the numbered files of a video that is stored in chunks.", gt=0)
    frame_folders: bool = setting(True, "Read each folder of images as one video. Otherwise each image is a still.")
    folder_frame_rate: float = setting(30.0, "Frames a second of videos that are images or arrays.", gt=0, le=10_000)

    holdout: float = auto(0.0, "Share of the training images to keep out of training and score on.", ge=0, lt=1)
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
    image_mean: Annotated[list[float], BeforeValidator(listed)] = auto([0.5] * 3, "Mean of each channel, once scaled.")
    image_std: Annotated[list[PositiveFloat], BeforeValidator(listed)] = auto([0.5] * 3, "Each channel's deviation.")
    native_crop: bool = setting(False, "Cut windows of `model.image_size` pixels from images, and do not shrink them.")
    shrink_to: int = auto(0, "Shrink images and frames to this short side as they are decoded; 0 is off.", ge=0)
    cache_dir: Location | None = setting(None, "A folder that keeps decoded, shrunk images for this and later runs.")
    temporary_cache: bool = auto(False, "Without `data.cache_dir`, keep them in a temporary folder for this run.")
    max_pixels: int = setting(100_000_000, "Larger images count as unreadable, and are never decoded.", ge=1)
    max_unreadable: float = setting(0.05, "Stop past this share of unreadable images, if ten or more.", ge=0, le=1)

    knn_bank_size: int = setting(5000, "The most labelled images that vote in the kNN score.", ge=1)
    knn_query_size: int = setting(1000, "The most images that the kNN score classifies.", ge=1)

    _reads_captions: bool = False

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(f"weights needs one number for each of the {len(self.train)} sources in data.train")
        if self.holdout and (self.eval or self.eval_split):
            raise ValueError("holdout makes an evaluation set, so it cannot go with eval or eval_split")
        if self.intensity_window and self.intensity_window[0] >= self.intensity_window[1]:
            raise ValueError("intensity_window needs two different numbers, the smaller first")
        if self.native_crop and (self.cache_dir or self.temporary_cache):
            raise ValueError("native_crop keeps images at their size, so it cannot go with a cache")
        if len(paces := [key for key in PACE_KEYS if getattr(self, key)]) > 1:
            raise ValueError(f"{paces[0]} and {paces[1]} are both given; choose one")
        if self.relevance and self.holdout:
            raise ValueError("relevance is for the rows of an evaluation set, so it cannot go with holdout")
        return self

    def expect_captions(self, wanted: bool, user: str) -> None:
        """Before the data is opened. Captions are read only for a `user` that has a use for them."""
        if not wanted and (ignored := self.changed(CAPTION_KEYS)):
            raise UsageError(f"data.{ignored[0]} does not apply to {user}, which reads no captions.")
        self._reads_captions = wanted
        self.fill(spans=wanted)

    def expect(self, media: Media, user: str) -> None:
        """Settle `media` for the `user` of the data, and refuse the settings of the other kind."""
        self.fill(media=media)
        if self.media != media:
            raise UsageError(f"data.media is {self.media}, but {user} takes {media}s.")
        if ignored := self.changed(IMAGE_KEYS if self.is_video else VIDEO_KEYS):
            raise UsageError(f"data.{ignored[0]} does not apply to {user}, which takes {media}s.")
        if self.is_video:
            self.fill(train=[VIDEO_SAMPLE], num_channels=3, high_precision=False)

    def check_shrinking(self, image_size: int) -> None:
        if self.shrink_to and self.native_crop:
            raise UsageError("data.native_crop keeps images at their size, so it cannot go with shrink_to.")
        if 0 < self.shrink_to < image_size:
            raise UsageError(
                f"data.shrink_to is {self.shrink_to}, which is less than the model's image_size, {image_size}. "
                f"Try --data.shrink_to {2 * image_size}."
            )

    def check_outside(self, cache: Path, key: str) -> None:
        """Or a later run would take its files for data."""
        for place in filter(None, [*self.train, self.eval]):
            if cache.resolve().is_relative_to(Path(place).expanduser().resolve()):
                raise UsageError(f"The cache, {cache}, is inside {place}. Choose another {key}.")

    def read_videos_like(self, processor: Mapping[str, Any]) -> None:
        """As an export's processor records it, where the user has not chosen otherwise."""
        recorded = {key: processor[key] for key in RECORDED_VIDEO_KEYS if processor.get(key)}
        if self.has_a_pace:
            recorded = {key: value for key, value in recorded.items() if key not in PACE_KEYS}
        self.fill(**{key: tuple(value) if isinstance(value, list) else value for key, value in recorded.items()})

    @property
    def reads_captions(self) -> bool:
        return self._reads_captions

    @property
    def has_a_pace(self) -> bool:
        return any(getattr(self, key) for key in PACE_KEYS)

    @property
    def is_video(self) -> bool:
        return self.media == "video"

    @property
    def noun(self) -> str:
        """What messages call the samples."""
        return f"{self.media}s"

    @property
    def is_plain_rgb(self) -> bool:
        """Whether stock image processors and colour adjustments apply."""
        return self.num_channels == 3 and not self.high_precision and self.intensity_window is None
