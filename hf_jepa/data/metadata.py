"""A picture's metadata: which way up it is shown, and taking out what is too damaged for Pillow to get past.

An orientation is one of EXIF's eight, and 1 is as stored.
"""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

ORIENTATIONS = range(1, 9)
SHORT, LONG = 3, 4  # EXIF's codes for whole numbers of two and four bytes
ENTRY_BYTES = 12
PNG_SIGNATURE_BYTES = 8
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
JPEG_START_OF_SCAN = 0xDA
JPEG_METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)  # application segments, and comments
JPEG_COLOUR_SPACE = re.compile(rb"JFIF\0.{9}|Adobe.{7}", re.DOTALL)  # Decoding depends on these segments.


def upright(array: np.ndarray, orientation: Any) -> np.ndarray:
    """Apply `orientation` to an array (height, width, channels). A value that is no orientation changes nothing."""
    array = array.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else array
    return array[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def orientation_of(image: Image.Image) -> int:
    """The orientation in an image's metadata, however damaged the rest of that is."""
    return orientation_in_exif(image.info.get("exif")) or pillows_orientation(image)


def pillows_orientation(image: Image.Image) -> int:
    """The orientation that Pillow finds, which may also come from XMP or from a PNG's text."""
    with suppress(Exception):  # Its parser fails in many ways on damaged metadata.
        return ORIENTATIONS.index(image.getexif()[ExifTags.Base.Orientation]) + 1
    return 1


def orientation_in_exif(exif: Any) -> int | None:
    """Read the orientation alone from EXIF's bytes. Pillow reads every tag, and gives up at the first damaged one."""
    if not isinstance(exif, bytes):
        return None
    exif = exif.removeprefix(b"Exif\0\0")
    order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):  # cut off
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        (entries,) = struct.unpack_from(f"{order}H", exif, start)
        for place in range(start + 2, start + 2 + entries * ENTRY_BYTES, ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", exif, place)
            if tag == ExifTags.Base.Orientation and kind in (SHORT, LONG):
                (value,) = struct.unpack_from(order + ("H" if kind == SHORT else "I"), exif, place + 8)
                return value if value in ORIENTATIONS else None
    return None


def orientation_of_matrix(matrix: np.ndarray) -> int:
    """The orientation nearest to a video's 3x3 display matrix, which takes the row (x, y, 1) to its place on screen."""
    (x_to_x, x_to_y), (y_to_x, y_to_y) = matrix[:2, :2].tolist()
    if abs(x_to_x) + abs(y_to_y) >= abs(x_to_y) + abs(y_to_x):
        return [[1, 2], [4, 3]][y_to_y < 0][x_to_x < 0]
    return [[5, 6], [8, 7]][x_to_y < 0][y_to_x < 0]


class Stripped(NamedTuple):
    content: bytes  # the file without its metadata
    exif: bytes = b""  # what was taken out, which may still hold the orientation


def _strip_png(content: bytes) -> Stripped:
    kept, exif, start = [content[:PNG_SIGNATURE_BYTES]], b"", PNG_SIGNATURE_BYTES
    while start + 8 <= len(content):
        length, name = struct.unpack_from(">I4s", content, start)
        end = start + 8 + length + 4  # A checksum follows the body.
        if name in PNG_PIXEL_CHUNKS:
            kept.append(content[start:end])
        elif name == b"eXIf":
            exif = content[start + 8 : end - 4]
        start = end
    return Stripped(b"".join(kept), exif)


def _strip_jpeg(content: bytes) -> Stripped:
    kept, exif, start = [content[:2]], b"", 2
    while start + 4 <= len(content):
        lead, marker, length = struct.unpack_from(">BBH", content, start)
        if lead != 0xFF or marker in (0, 0xFF):  # padding between segments
            start += 1
            continue
        if marker == JPEG_START_OF_SCAN:
            break
        end = start + 2 + max(2, length)
        body = content[start + 4 : end]
        if marker not in JPEG_METADATA_MARKERS or JPEG_COLOUR_SPACE.match(body):
            kept.append(content[start:end])
        elif body.startswith(b"Exif\0\0"):
            exif = exif or body
        start = end
    return Stripped(b"".join([*kept, content[start:]]), exif)


def _strip_avif(content: bytes) -> Stripped:
    """Give the EXIF item a type that decoders skip, so that no offset moves. AVIF keeps its orientation elsewhere."""
    return Stripped(re.sub(rb"(infe\x02.{7})Exif", rb"\1skip", content, flags=re.DOTALL))


# By format. Pillow parses the metadata of the others only when asked, and a TIFF has a second reader.
STRIPPERS: dict[str, Callable[[bytes], Stripped]] = {"PNG": _strip_png, "JPEG": _strip_jpeg, "AVIF": _strip_avif}
