"""Taking the metadata out of a picture's file, for when it is too damaged for Pillow to get past."""

import re
import struct
from collections.abc import Callable
from typing import NamedTuple

PNG_SIGNATURE_BYTES = 8
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
JPEG_START_OF_SCAN = 0xDA
JPEG_METADATA_MARKERS = (*range(0xE0, 0xF0), 0xFE)  # application segments, and comments
JPEG_COLOUR_SPACE = re.compile(rb"JFIF\0.{9}|Adobe.{7}", re.DOTALL)  # Decoding depends on these segments.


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
