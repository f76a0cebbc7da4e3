"""Reading text files in the encodings that editors and spreadsheets use."""

from pathlib import Path

from .errors import UsageError

# Left to choose among all code pages, a detector mistakes one for another in a short file.
WESTERN = "cp1252"  # what Excel writes in western Europe and the Americas
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WESTERN)


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(content: bytes, name: str | Path) -> str:
    """Decode the file `name`, dropping byte-order marks and normalising newlines. A damaged file is refused."""
    import chardet

    # The detector would take DOS's end mark for binary data, and a final accent for the start of a UTF-8 character.
    sample = content.replace(b"\x1a", b" ") + (b"" if b"\0" in content else b"\n\n")
    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=ENCODINGS, compat_names=False)["encoding"]
    encoding = "utf-8" if found is None or (found == WESTERN and _is_mostly_utf8(content)) else found
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UsageError(
            f"{name}, line {line}: the byte {error.object[error.start]:#04x} is not valid {encoding}, so the file is "
            "damaged or in another encoding. Correct that line, and save the file as UTF-8."
        ) from error
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _is_mostly_utf8(content: bytes) -> bool:
    """Whether `content` has as many UTF-8 accents as stray bytes. As Windows-1252, each accent would be garbled."""
    readable = content.decode(errors="ignore")
    accents = len(readable) - len(readable.encode("ascii", errors="ignore"))
    return accents >= len(content) - len(readable.encode())
