"""Decoding ordinary pictures, in colour or grey, to upright pixels. Pillow does most of it."""

import io
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import Image

from .formats import HEADER_BYTES, UnreadableImage, check_pixels
from .metadata import STRIPPERS, orientation_in_exif, orientation_of, upright

ONE_CHANNEL_MODES = ("L", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def read_picture(file: IO[bytes], kind: str, max_pixels: int, least_side: int = 0) -> np.ndarray:
    """Decode a file of the format `kind`. If that fails, try again without its metadata, which may be the cause."""
    try:
        return _read(file, kind, max_pixels, least_side)
    except MemoryError:
        raise
    except Exception:  # Decoders fail in many ways on damaged files.
        if kind not in STRIPPERS:
            raise
    file.seek(0)
    content, exif = STRIPPERS[kind](file.read())
    return upright(_read(io.BytesIO(content), kind, max_pixels, least_side), orientation_in_exif(exif))


def open_picture(file: IO[bytes], kind: str) -> Image.Image:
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


def from_pillow(image: Image.Image, max_pixels: int) -> np.ndarray:
    check_pixels(3 * image.width * image.height, max_pixels)
    image.load()  # first, because a PNG's metadata may follow its pixels, and a TIFF is turned as it loads
    orientation = orientation_of(image)
    if image.mode not in (*ONE_CHANNEL_MODES, "RGB"):
        # Alpha is dropped, not blended, because that is what the stock pipeline does to the model's input.
        image = image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")
    return upright(np.atleast_3d(np.array(image)), orientation)


def _read(file: IO[bytes], kind: str, max_pixels: int, least_side: int) -> np.ndarray:
    if kind == "JPEG":
        return _read_jpeg(file, max_pixels, least_side)
    file.seek(0)
    header = file.read(HEADER_BYTES)
    if kind == "PNG" and header[24] == 16 and header[25] != 0:  # its depth, and "not plain grey"
        return _read_deep_colour_png(file, max_pixels)
    pixels = from_pillow(open_picture(file, kind), max_pixels)
    return pixels.astype(np.uint16) if kind == "PPM" and pixels.dtype == np.int32 else pixels


def _read_jpeg(file: IO[bytes], max_pixels: int, least_side: int) -> np.ndarray:
    """Decode with simplejpeg, which gives Pillow's pixels with fewer copies. Unusual or damaged files go to Pillow."""
    import simplejpeg

    image = open_picture(file, "JPEG")
    check_pixels(3 * image.width * image.height, max_pixels)
    if 0 < 2 * least_side <= min(image.size):
        image.draft(None, (least_side, least_side))
    elif image.mode == "RGB":
        file.seek(0)
        with suppress(ValueError):
            return upright(simplejpeg.decode_jpeg(file.read()), orientation_of(image))
    return from_pillow(image, max_pixels)


def _read_deep_colour_png(file: IO[bytes], max_pixels: int) -> np.ndarray:
    """Decode a 16-bit colour PNG. Pillow keeps one byte of each value, so it is read once in each byte order."""

    def unpacked_as(raw_mode: str) -> np.ndarray:
        image: Any = open_picture(file, "PNG")
        check_pixels(3 * image.width * image.height, max_pixels)
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return upright(np.array(image, dtype=np.uint16), orientation_of(image))

    stored_as: str = open_picture(file, "PNG").tile[0].args  # type: ignore[attr-defined]
    if stored_as.startswith("LA"):
        grey_and_alpha = unpacked_as("RGBA")  # their four bytes
        return grey_and_alpha[..., :1] << 8 | grey_and_alpha[..., 1:2]
    return (unpacked_as(stored_as) << 8 | unpacked_as(stored_as.replace("16B", "16L")))[..., :3]
