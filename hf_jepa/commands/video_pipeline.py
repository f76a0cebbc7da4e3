"""The pipelines for video. Importing this module registers them."""

import inspect
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, Pipeline, VideoClassificationPipeline
from transformers.pipelines import PIPELINE_REGISTRY

from ..data.settings import DataSettings
from ..data.sources.files import File
from ..data.table import Fetched, Item
from ..data.video.frames import Frames, is_frame
from ..hub.files import RUN_ID_KEY
from ..pretrained.video_encoder import VideoViews, views_reader

TASK = "video-feature-extraction"


class VideoFeaturePipeline(Pipeline):
    """Extracts the tokens of a video's middle clip, (1, tokens, width), or with `pool=True` all clips' mean token.

    A video is a file, a URL, bytes, a folder of frames, an array or a list of frames, or a still image.
    A list of files is a batch of videos.
    With `clips=N`, the tokens of N clips from all along the video are concatenated.
    """

    _load_processor = _load_image_processor = _load_feature_extractor = _load_tokenizer = False
    _load_video_processor = True

    def __call__(self, inputs: Any, *args: Any, **options: Any) -> Any:
        in_memory = isinstance(inputs, list | tuple) and not any(isinstance(each, str | os.PathLike) for each in inputs)
        if in_memory and inputs and all(map(is_frame, inputs)):  # or the base class would take it for a batch
            inputs = Frames([Fetched(frame) for frame in inputs])
        return super().__call__(inputs, *args, **options)

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *parameters: Any) -> Any:
        """Iterate with a batch size of 1: one video is thousands of tokens, and the base class cannot batch clips."""
        return super().get_iterator(inputs, num_workers, 1, *parameters)

    def _sanitize_parameters(
        self, pool: bool | None = None, return_tensors: bool | None = None, **reading: Any
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unknown := reading.keys() - {"clips", "num_frames", "frame_rate", "frame_stride", "folder_frame_rate"}:
            raise TypeError(f"The {TASK} pipeline has no option {min(unknown)}.")
        output = {"pool": pool, "return_tensors": return_tensors}
        if pool is not None:
            reading["is_whole"] = pool
        return reading, {}, {name: value for name, value in output.items() if value is not None}

    def preprocess(
        self, video: Any, clips: int | None = None, num_frames: int | None = None, **timing: Any
    ) -> dict[str, Any]:
        return {"clips": _read_clips(self, video, clips, num_frames, **timing)}

    def _forward(self, inputs: dict[str, Any]) -> dict[str, Any]:
        has_predictor = "skip_predictor" in inspect.signature(self.model.forward).parameters
        options = {"skip_predictor": True} if has_predictor else {}
        tokens = [self.model(clip, **options).last_hidden_state for clip in inputs["clips"].unbind(1)]
        return {"tokens": torch.cat(tokens, dim=1)}

    def postprocess(self, outputs: dict[str, Any], pool: bool = False, return_tensors: bool = False) -> Any:
        features = outputs["tokens"].mean(dim=1) if pool else outputs["tokens"]
        return features if return_tensors else features.tolist()


class VideoLabelPipeline(VideoClassificationPipeline):
    """Video classification that samples frames for our exports as in training. Other models get the stock behaviour.

    The stock pipeline needs torchcodec, and spreads its frames over the whole video, whatever their rate then is.
    """

    def preprocess(self, video: Any, num_frames: int | None = None, frame_sampling_rate: int | None = None) -> Any:
        if not hasattr(self.model.config, RUN_ID_KEY):
            return super().preprocess(video, num_frames, frame_sampling_rate or 1)
        [clips] = _read_clips(self, video, None, num_frames, is_whole=True, frame_stride=frame_sampling_rate)
        return {"pixel_values_videos": clips}

    def get_iterator(self, inputs: Any, num_workers: int, batch_size: int, *parameters: Any) -> Any:
        """The clips that cover one video are a batch already."""
        is_ours = hasattr(self.model.config, RUN_ID_KEY)
        return super().get_iterator(inputs, num_workers, 1 if is_ours else batch_size, *parameters)

    def _forward(self, model_inputs: Any) -> Any:
        outputs = super()._forward(model_inputs)
        if hasattr(self.model.config, RUN_ID_KEY):
            outputs.logits = outputs.logits.mean(dim=0, keepdim=True)
        return outputs


def _read_clips(
    pipeline: Any, video: Any, clips: int | None, num_frames: int | None, is_whole: bool = False, **timing: Any
) -> torch.Tensor:
    """Decode and preprocess a video into (1, clips, frames, 3, size, size). By default all, if `is_whole`."""
    settings = DataSettings(media="video", num_channels=3, **timing)
    config = pipeline.model.config
    reader = views_reader(config, vars(config), pipeline.video_processor, settings, VideoViews(clips, 1, num_frames))
    if not (clips or is_whole):
        reader = replace(reader, clips=1)
    if isinstance(video, str | os.PathLike):
        item = Item(os.fspath(video), None, File(Path(), os.path.expanduser(video)))  # noqa: PTH111
    else:
        item = Item("The video", None, Fetched(video))
    options = {"return_tensors": "pt", "input_data_format": "channels_first"}
    frames = pipeline.video_processor(reader.read(item), **options)["pixel_values_videos"]
    return frames.unflatten(1, (-1, reader.num_frames)).to(pipeline.dtype)


PIPELINE_REGISTRY.supported_tasks["video-classification"]["impl"] = VideoLabelPipeline
PIPELINE_REGISTRY.register_pipeline(TASK, pipeline_class=VideoFeaturePipeline, pt_model=AutoModel, type="video")
