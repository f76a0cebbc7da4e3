"""What can be read: the formats of images and videos, the limits on their size, and counting those that cannot."""

import re
from dataclasses import dataclass, field

from ..common.errors import JepaError, UsageError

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
VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".webm", ".mkv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"),
    *(".ogv", ".mxf", ".3gp"),
)
TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, ".zip")
SYSTEM_FILES = {
    "__macosx",
    "thumbs.db",
    "desktop.ini",
    ".ds_store",
    "@eadir",
    "$recycle.bin",
    "system volume information",
}
HEADER_BYTES = 32
MAX_FILE_BYTES = 512 * 2**20  # for what must be held in memory: a member of an archive, or a download
TOO_LARGE = f"over the limit of {MAX_FILE_BYTES >> 20} MiB for a file in an archive or at a URL"
UNKNOWN_FORMAT = "not an image or video in a known format"
NO_CAPTION = "its caption is empty"

_SIGNATURE = re.compile(
    b"|".join(b"(?P<%s>%s)" % (name.encode(), start) for name, start in SIGNATURES.items()), re.DOTALL
)
MIN_TO_STOP = 10
MIN_SEEN = 1000  # A stream has no size, so the share is of what has been read, and noisy at first.
SHOWN = 3


class UnreadableImage(JepaError):
    """An image or video cannot be read. The message gives the reason."""


def format_of(header: bytes) -> str | None:
    match = _SIGNATURE.match(header)
    return match.lastgroup if match else None


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def has_media_suffix(name: str, videos_too: bool) -> bool:
    return has_image_suffix(name) or (videos_too and has_video_suffix(name))


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_system_file(name: str) -> bool:
    return name.startswith("._") or name.lower() in SYSTEM_FILES


def check_pixels(values: int, max_pixels: int) -> None:
    """Refuse an image over `max_pixels`. `values` counts every channel, and at least three for each pixel."""
    if values > 3 * max_pixels:
        raise UnreadableImage(f"{values // 3:,} pixels are over data.max_pixels ({max_pixels:,})")


@dataclass
class UnreadableFiles:
    max_share: float
    reasons: dict[str, str] = field(default_factory=dict)  # by the image's id

    def check(self, images: int) -> None:
        count = len(self.reasons)
        if count >= MIN_TO_STOP and count > self.max_share * images:
            raise self.error(
                f"{count:,} of {images:,} images cannot be read, which is over data.max_unreadable ({self.max_share:g})"
            )

    def check_so_far(self, size: int | None, seen: int) -> None:
        self.check(size or max(seen, MIN_SEEN))

    def error(self, headline: str) -> UsageError:
        examples = [f"  {name}: {reason}" for name, reason in list(self.reasons.items())[:SHOWN]]
        return UsageError("\n".join([f"{headline}." + (" For example:" if examples else ""), *examples]))
