"""Detecting image and video formats, and the limits on their size."""

import re

from ..common.errors import JepaError

# A suffix only saves opening the file. What has none of these is judged by its first bytes.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".heic", ".heif"),
    *(".ppm", ".pgm", ".npy"),
)
SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n",
    "WEBP": rb"RIFF....WEBP",
    "BMP": rb"BM....\0\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "GIF": rb"GIF8[79]a",
    "AVIF": rb"....ftyp(avi[fs]|m[is]f1.{4,16}avi[fs])",
    "HEIF": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "PPM": rb"P[56]\s+[#\d]",
    "NPY": rb"\x93NUMPY",
}
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".webm", ".mkv")
OTHER_VIDEO_SUFFIXES = (".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv", ".ogv", ".mxf")
VIDEO_SIGNATURES = {  # by FFmpeg's name for the format
    "mov": rb"....(ftyp(?!M4[ABP] |avi[fs]|hei[cxms]|hev[cx]|m[is]f1|crx )|moov|mdat)|\0...(wide|free|skip)",
    "avi": rb"RIFF....AVI ",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "gif": SIGNATURES["GIF"],
}
HEADER_BYTES = 32
MAX_FILE_BYTES = 512 * 2**20  # for what must be held in memory: a member of an archive, or a download
TOO_LARGE = f"over the limit of {MAX_FILE_BYTES >> 20} MiB for a file in an archive or at a URL"

_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), start) for name, start in SIGNATURES.items()), re.DOTALL
)


class UnreadableImage(JepaError):
    """An image or video cannot be read. The message gives the reason."""


def format_of(header: bytes) -> str | None:
    match = _SIGNATURE.match(header)
    return match.lastgroup if match else None


def video_format_of(header: bytes) -> str | None:
    return next((name for name, start in VIDEO_SIGNATURES.items() if re.match(start, header, re.DOTALL)), None)


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def has_media_suffix(name: str, videos_too: bool) -> bool:
    return has_image_suffix(name) or (videos_too and has_video_suffix(name))


def is_media(header: bytes, videos_too: bool) -> bool:
    return bool(format_of(header) or (videos_too and video_format_of(header)))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def check_pixels(values: int, max_pixels: int) -> None:
    """Refuse an image over `max_pixels`. `values` counts every channel, and at least three for each pixel."""
    if values > 3 * max_pixels:
        raise UnreadableImage(f"{values // 3:,} pixels are over data.max_pixels ({max_pixels:,})")
