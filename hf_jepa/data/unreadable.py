"""Counting unreadable images, and stopping the run if there are too many."""

from dataclasses import dataclass, field

from ..common.errors import UsageError

MIN_TO_STOP = 10
MIN_SEEN = 1000  # A stream has no size, so the share is of what has been read, and noisy at first.
SHOWN = 3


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
        return UsageError("\n".join([f"{headline}." + " For example:" * bool(examples), *examples]))
