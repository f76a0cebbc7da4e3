"""Decoding a stored image to upright pixels, with their values and dtype unchanged."""

import io
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from .formats import HEADER_BYTES, UnreadableImage, check_pixels, format_of, video_format_of

ONE_CHANNEL_MODES = ("L", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def decode(stored: Any, max_pixels: int, channels: int | None = None, least_side: int = 0) -> np.ndarray:
    """Decode a path, bytes, a PIL image, an array or a tensor to an array (height, width, channels).

    `channels`, where it is known, settles which axis of an array holds them, and whether a fourth is alpha.
    A JPEG file may come at a half, a quarter or an eighth of its size, if that leaves `least_side` pixels a side.
    """
    if isinstance(stored, torch.Tensor):
        return (
            np.moveaxis(stored.numpy(force=True), 0, -1)
            if stored.ndim == 3
            else _channels_last(stored.numpy(force=True), channels)
        )
    if isinstance(stored, np.ndarray):
        return _channels_last(stored, channels)
    if isinstance(stored, Image.Image):
        return _from_pillow(stored, max_pixels)
    if not isinstance(stored, bytes | str | os.PathLike):
        raise UnreadableImage("no image" if stored is None else f"a {type(stored).__name__} is not an image")
    with io.BytesIO(stored) if isinstance(stored, bytes) else Path(stored).open("rb") as file:
        header = file.read(HEADER_BYTES)
        file.seek(0)
        kind = format_of(header)
        if kind is None and video_format_of(header):
            raise UnreadableImage("a video, which only a video model takes")
        if kind is None:
            raise UnreadableImage("not an image or video in a known format" if header else "an empty file")
        if kind == "NPY":
            return _read_npy(file, max_pixels, channels)
        if kind == "TIFF":
            return _read_tiff(file, max_pixels, channels)
        if kind == "PNG" and header[24] == 16 and header[25] != 0:  # its depth, and "not plain grey"
            return _read_deep_colour_png(file, max_pixels)
        if kind == "JPEG":
            return _read_jpeg(file, max_pixels, least_side)
        pixels = _from_pillow(_open(file, kind), max_pixels)
        return pixels.astype(np.uint16) if kind == "PPM" and pixels.dtype == np.int32 else pixels


def _open(file: IO[bytes], kind: str) -> Image.Image:
    if kind == "HEIF":
        try:
            import pillow_heif
        except ImportError as error:
            raise UnreadableImage("HEIC needs the heic extra of hf_jepa: pip install pillow-heif") from error
        pillow_heif.register_heif_opener()
    file.seek(0)
    try:
        return Image.open(file, formats=[kind])
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"a damaged {kind} file") from error


def _from_pillow(image: Image.Image, max_pixels: int) -> np.ndarray:
    check_pixels(3 * image.width * image.height, max_pixels)
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # Otherwise this would only make a copy.
        image = ImageOps.exif_transpose(image)
    # Alpha is dropped, not blended, because that is what the stock pipeline does to the model's input.
    if image.mode not in (*ONE_CHANNEL_MODES, "RGB"):
        image = image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")
    return np.atleast_3d(np.array(image))


def _read_jpeg(file: IO[bytes], max_pixels: int, least_side: int) -> np.ndarray:
    """Decode with simplejpeg, which gives Pillow's pixels with fewer copies. Unusual or damaged files go to Pillow."""
    import simplejpeg

    image = _open(file, "JPEG")
    check_pixels(3 * image.width * image.height, max_pixels)
    if 0 < 2 * least_side <= min(image.size):
        image.draft(None, (least_side, least_side))
    elif image.mode == "RGB":
        file.seek(0)
        with suppress(ValueError):
            return _upright(simplejpeg.decode_jpeg(file.read()), image.getexif().get(ExifTags.Base.Orientation, 1))
    return _from_pillow(image, max_pixels)


def _read_deep_colour_png(file: IO[bytes], max_pixels: int) -> np.ndarray:
    """Decode a 16-bit colour PNG. Pillow keeps one byte of each value, so it is read once in each byte order."""

    def unpacked_as(raw_mode: str) -> np.ndarray:
        image: Any = _open(file, "PNG")
        check_pixels(3 * image.width * image.height, max_pixels)
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return np.array(ImageOps.exif_transpose(image), dtype=np.uint16)

    stored_as: str = _open(file, "PNG").tile[0].args  # type: ignore[attr-defined]
    if stored_as.startswith("LA"):
        grey_and_alpha = unpacked_as("RGBA")  # their four bytes
        return grey_and_alpha[..., :1] << 8 | grey_and_alpha[..., 1:2]
    return (unpacked_as(stored_as) << 8 | unpacked_as(stored_as.replace("16B", "16L")))[..., :3]


def _read_npy(file: IO[bytes], max_pixels: int, channels: int | None) -> np.ndarray:
    first_version = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0)(
        file
    )
    _check_array(shape, dtype, max_pixels)
    file.seek(0)
    return _channels_last(np.lib.format.read_array(file, allow_pickle=False), channels)


def _read_tiff(file: IO[bytes], max_pixels: int, channels: int | None) -> np.ndarray:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        series: Any = tiff.series[0]
        page = series.keyframe
        if series.ndim > 3 or (series.ndim == 3 and series.axes.endswith("YXS")) or page.photometric == 3:  # a palette
            series = page  # Take the first picture of a stack.
        if _is_picture(page, series.ndim, channels):
            return _from_pillow(_open(file, "TIFF"), max_pixels)
        _check_array(series.shape, series.dtype, max_pixels)
        try:
            array = series.asarray()
        except (ValueError, ImportError, KeyError) as error:
            if "imagecodecs" in str(error):
                raise UnreadableImage(
                    "this compression needs the tiff extra of hf_jepa: pip install imagecodecs"
                ) from error
            raise
        array = (
            np.moveaxis(array, series.axes.index("S"), -1) if "S" in series.axes else _channels_last(array, channels)
        )
        return _upright(_deep_colours(array, page, channels), page.tags.valueof("Orientation", 1))


def _deep_colours(array: np.ndarray, page: Any, channels: int | None) -> np.ndarray:
    """Convert a 16-bit TIFF to grey or RGB if it is an ordinary picture. Multi-band data is left unchanged."""
    if array.dtype.kind != "u" or channels == array.shape[-1] != 3:
        return array
    white, kind = np.iinfo(array.dtype).max, (page.photometric.name, array.shape[-1])
    if kind == ("MINISWHITE", 1):
        return white - array
    if kind == ("SEPARATED", 4):
        return ((white - array[..., :3]) * ((white - array[..., 3:]) / white)).round().astype(array.dtype)
    # Many writers mark any fourth band as alpha, so it counts as that only when it is opaque.
    return array[..., :3] if kind == ("RGB", 4) and (channels == 3 or (array[..., 3] == white).all()) else array


def _is_picture(page: Any, dimensions: int, channels: int | None) -> bool:
    """Whether a TIFF page holds colours or one grey plane, which Pillow reads, rather than bands."""
    if page.samplesperpixel == 1:
        plain = ("bool", "uint8", "uint16") if page.photometric != 0 else ("bool", "uint8")
        return dimensions == 2 and page.dtype is not None and page.dtype.name in plain
    if page.bitspersample != 8 or page.sampleformat != 1 or (channels == page.samplesperpixel != 3):
        return False
    colours = {"RGB": 3, "YCBCR": 3, "CIELAB": 3, "SEPARATED": 4}.get(page.photometric.name, 1)
    alphas = sum(extra != 0 for extra in page.extrasamples)
    return alphas <= 1 and colours + alphas == page.samplesperpixel


def _check_array(shape: tuple[int, ...], dtype: Any, max_pixels: int) -> None:
    if len(shape) not in (2, 3) or 0 in shape or np.dtype(dtype).kind not in "biuf":
        raise UnreadableImage(f"an array of shape {shape} and type {dtype} is not an image")
    check_pixels(math.prod(shape) * (3 if len(shape) == 2 or min(shape) == 1 else 1), max_pixels)


def _channels_last(array: np.ndarray, channels: int | None) -> np.ndarray:
    """Move the channel axis last. It is the end axis of length `channels`, else the odd one out, else the shorter."""
    if array.ndim == 2:
        return array[..., None]
    if array.ndim != 3:
        raise UnreadableImage(f"an array of shape {array.shape} is not an image")
    first, middle, last = array.shape
    if (first == channels) != (last == channels):
        at_the_front = first == channels
    elif (first == middle) != (middle == last):
        at_the_front = middle == last
    else:
        at_the_front = first < last
    return np.moveaxis(array, 0, -1) if at_the_front else array


def _upright(array: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation."""
    array = array.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else array
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
