"""Data loader state that is gathered from all processes: unreadable images, and the read positions of streams."""

from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from ..common.console import say
from ..data.loading import TrainingData

UNREADABLE_FILE = "unreadable.txt"
NAMED_ON_SCREEN = 10


def count_unreadable(data: TrainingData, samples_seen: int, output_dir: str) -> None:
    """Gather and report unreadable images, and stop the run if there are too many. Every process must call this."""
    known = len(data.unreadable.reasons)
    for found in gather_object([data.newly_unreadable]):
        data.unreadable.reasons |= found
    data.newly_unreadable = {}
    report_unreadable(data, output_dir, already_named=known)
    data.unreadable.check_so_far(data.source_size or data.size, samples_seen)


def report_unreadable(data: TrainingData, output_dir: str, already_named: int = 0) -> None:
    lines = [f"{name}: {reason}" for name, reason in list(data.unreadable.reasons.items())[already_named:]]
    if not lines or not PartialState().is_main_process:
        return
    path = Path(output_dir, UNREADABLE_FILE)
    with path.open("a" if already_named else "w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(f"{line}\n" for line in lines)
    for line in lines[: max(0, NAMED_ON_SCREEN - already_named)]:
        say(f"Warning: skipping {line}")
    if already_named <= NAMED_ON_SCREEN < already_named + len(lines):
        say(f"Warning: more images are unreadable. All are named in {path}.")


def gather_bookmarks(data: TrainingData) -> dict[str, list[int]]:
    """Gather the furthest read position of each stream reader. Every process must call this."""
    bookmarks: dict[str, list[int]] = {}
    for own in gather_object([data.sampler.bookmarks]):
        bookmarks |= {key: max(bookmark, bookmarks.get(key, bookmark)) for key, bookmark in own.items()}
    return bookmarks
