"""Turning the bytes of a user's file into text."""

import re
from collections.abc import Callable

from .errors import UsageError

UTF_8 = ("utf-8", "utf-8-sig")
NOT_ASCII_WORD = re.compile(rb"(?<![^\0- ,;])[^\0- ,;\x80-\xff]*+[\x80-\xff][^\0- ,;]*")


def decode_text(content: bytes, name: object, note: Callable[[str], object]) -> str:
    """Decode the file `name`, with plain line ends. `note` is told which encoding was read, unless it is UTF-8."""
    import chardet

    # A table is mostly paths and a few labels over and over, which the detector never takes for Japanese. So it is
    # shown each other word once. Text with zero bytes is UTF-16 or UTF-32, and has no words of single bytes.
    sample = content if b"\0" in content else b"  ".join([*dict.fromkeys(NOT_ASCII_WORD.findall(content)), b""])
    web = chardet.EncodingEra.MODERN_WEB
    encoding = chardet.detect(sample, encoding_era=web, prefer_superset=True, compat_names=False)["encoding"]
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{name}, line {line}: the byte {error.object[error.start]:#04x} is not valid {error.encoding}, so the "
            "file is damaged or in another encoding. Correct that line, and save the file as UTF-8."
        ) from error
    if encoding not in UTF_8 and not text.isascii():
        note(f"{name} is not UTF-8, and is read as {encoding}. If its text looks wrong, save it as UTF-8.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
