"""Choosing the images or clips that a run reads only once, and drawing the frames that a step takes of a clip."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from ...data.reading import ImageReader
from ...data.rng import Draws, Purpose, generator
from ...data.table import SampleTable
from ...data.transforms import without_far_ends
from ...data.video.reading import ClipReader


def fixed_samples(samples: SampleTable, reader: ImageReader, seed: int, count: int) -> SampleTable:
    """Choose up to `count` samples at random. A long video gives one for each of the clips that cover it."""
    random = generator(seed, Purpose.VIEWS)
    chosen = samples.take(random.permutation(len(samples))[:count])
    if not isinstance(reader, ClipReader):
        return chosen
    clips = [clip for item in chosen.items() for clip in reader.covering_clips(item)]
    return SampleTable.of(clips[row] for row in random.permutation(len(clips))[:count])


def with_more_frames(reader: ImageReader, frames: int) -> ImageReader:
    """A reader that spreads `frames` frames over each of the `fixed_samples`. They cost little more to decode."""
    assert isinstance(reader, ClipReader)
    spread = reader.settings.model_copy(update={"frame_rate": None, "frame_stride": None, "spread_frames": True})
    return replace(reader, settings=spread, num_frames=frames)


def central_square(clip: Tensor, size: int) -> Tensor:
    """The largest central square of a clip, resized to `size`."""
    return TF.center_crop(TF.resize(without_far_ends(clip, size), [size]), [size])


def drawn_frames(frames: int, count: int, draws: Draws) -> np.ndarray:
    """Choose `count` of each sample's `frames`, as (batch, count)."""
    return draws.uniform(frames).argsort()[:, :count].copy()


def some_frames(clips: Sequence[Tensor], count: int, draws: Draws) -> list[Tensor]:
    """Cut each clip (frames, ...) down to `count` random frames."""
    return [clip[rows] for clip, rows in zip(clips, drawn_frames(len(clips[0]), count, draws), strict=True)]
