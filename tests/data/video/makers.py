"""Small videos, and ways to read them."""

from fractions import Fraction

import av
import numpy as np

from hf_jepa.data.settings import DataSettings
from hf_jepa.data.table import Item
from hf_jepa.data.video.reading import ClipReader

CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".gif": "gif"}
BITS = 10


def numbered(count):
    """Frames whose stripes spell their numbers, which survive any codec."""
    bits = (np.arange(count)[:, None] >> np.arange(BITS) & 1).astype(np.uint8) * 255
    return np.broadcast_to(bits.repeat(8, axis=1)[:, None, :, None], (count, 16, 8 * BITS, 3)).copy()


def numbers_in(clip):
    stripes = np.asarray(clip)[:, 0, 8, 4::8] > 127
    return (stripes << np.arange(BITS)).sum(axis=1).tolist()


def moving_noise(seed, speed=1, count=12):
    image = np.random.default_rng(seed).integers(0, 256, (10, 12, 3), dtype=np.uint8).repeat(2, 0).repeat(2, 1)
    return np.stack([np.roll(image, speed * step, axis=1) for step in range(count)])


def write_video(
    path,
    frames,
    rate=25,
    *,
    codec=None,
    times=None,
    rotation=0,
    mirrored=False,
    sound_seconds=0,
    container=None,
    pixel_aspect=None,
    **container_options,
):
    """`times` are in milliseconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format=container, options=container_options) as container:
        options = {"g": "10", "bf": "2", "threads": "1"}
        options = {} if codec in ("wmv2", "flv") else options  # They have no B-frames.
        stream = container.add_stream(codec or CODECS.get(path.suffix, "libx264"), rate=rate, options=options)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        if path.suffix == ".gif":
            stream.codec_context.pix_fmt = "rgb8"
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono") if sound_seconds else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = number if times is None else times[number]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), layout="mono")
            silence.sample_rate = 8000
            container.mux(sound.encode(silence))
    return path


def video_settings(**given):
    settings = DataSettings(**given)
    settings.expect("video", "the test")
    return settings


def read_clip(stored, frames, at=0.0, **settings):
    return ClipReader(video_settings(**settings), 16, frames).read(Item("clip", None, lambda: stored), (at, 0))
