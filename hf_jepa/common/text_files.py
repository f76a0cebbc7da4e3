"""Turning the bytes of a user's file into text."""

import re
from collections.abc import Callable

from .errors import UsageError

NOT_WESTERN = re.compile(rb"[\x80-\xff]{2}|[\xd0\xdd\xde\xf0\xfd\xfe]")  # a run of such bytes, or a Turkish letter
NOT_ASCII_WORD = re.compile(rb"(?<![^\0- ,;])[^\0- ,;\x80-\xff]*+[\x80-\xff][^\0- ,;]*")


def decode_text(content: bytes, name: object, note: Callable[[str], object]) -> str:
    """Decode the file `name`, with plain line ends. `note` is told which encoding was read, unless it is UTF-8."""
    encoding = _encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(
            f"{name}, line {line}: the byte {error.object[error.start]:#04x} is not valid {error.encoding}, so the "
            "file is damaged or in another encoding. Correct that line, and save the file as UTF-8."
        ) from error
    if encoding != "utf-8" and not text.isascii():
        note(f"{name} is not UTF-8, and is read as {encoding}. If its text looks wrong, save it as UTF-8.")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _encoding_of(content: bytes) -> str:
    import chardet

    sample = content
    if b"\0" not in content:  # Otherwise it is UTF-16 or UTF-32, and has no words of single bytes.
        # A table is mostly paths and a few labels over and over, which the detector never takes for Japanese.
        sample = b"  ".join([*dict.fromkeys(NOT_ASCII_WORD.findall(content)), b""])
        readable = sample.decode(errors="ignore")
        if sum(not letter.isascii() for letter in readable) >= len(sample) - len(readable.encode()):
            return "utf-8"  # even with stray bytes, since a code page would garble every other accent
        if not NOT_WESTERN.search(sample):  # The detector takes a lone accent for any alphabet.
            return "cp1252"
    web = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, encoding_era=web, prefer_superset=True, compat_names=False)
    return found["encoding"] or "utf-8"
