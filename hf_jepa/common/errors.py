"""Failures that the command line reports as a short message, without a traceback."""

import difflib
import errno
import os
from collections.abc import Iterable

# Matched as text, because safetensors and torch wrap the system's errors in their own.
DISK_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class JepaError(Exception):
    """The base class of hf_jepa's errors. The message gives the cause and the fix."""

    exit_code = 1


class UsageError(JepaError, ValueError):
    """A setting or an input is wrong."""

    exit_code = 2


class HoldsVideos(UsageError):
    """The data holds videos, where images were expected. Whatever takes both catches this, and opens it again."""


class NotFinite(UsageError):
    """A pretrained model gives values that are not finite, before any training. A run in fp16 catches this."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or "" if none is close. `a.b` also matches a bare `b`."""
    known = list(known)
    last_part = word.rpartition(".")[2]
    matches = (
        [name for name in known if name.rpartition(".")[2] == last_part]
        or difflib.get_close_matches(word, known, n=1, cutoff=0.75)
        or [name for name in known if len(last_part) > 3 and last_part in name]
        or difflib.get_close_matches(word, known, n=1)
    )
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    """The first line of an error's message, without the advice and request ids that libraries add after it."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def disk_full_cause(error: Exception) -> str | None:
    """The system's words for a full disk or quota, if `error` has them."""
    return next((words for words in DISK_FULL if words in str(error)), None)
