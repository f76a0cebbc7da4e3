"""`Source`: the splits that were found at one data location."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..image_set import ImageSet
from ..streams import Stream

Split = ImageSet | Stream


@dataclass
class Source:
    splits: dict[str, Split]
    public_name: str  # for the model card, so never a local path
    hub_id: str | None = None
    skipped: Counter[str] = field(default_factory=Counter)  # by what they are, such as "files that are not images"
    default_split: str = "train"
    location: str = ""  # as the user gave it
    notes: list[str] = field(default_factory=list)  # sentences for the user, mostly on what is not used and why
    root: Path = Path()
    names: Sequence[str] = ()  # of the files below `root` that it was opened from

    @property
    def skip_notes(self) -> list[str]:
        """A line on what was skipped, if anything was."""
        counts = "; ".join(f"{what}: {count:,}" for what, count in self.skipped.items() if count)
        return [f"Skipped in {self.location}: {counts}"] if counts else []

    @property
    def image_sets(self) -> list[ImageSet]:
        """The splits that are not streams."""
        return [split for split in self.splits.values() if isinstance(split, ImageSet)]

    def files(self) -> Iterator[str]:
        """Yield every file that the source reads: those that it was opened from, and those that its tables name."""
        yield from (f"{self.root}/{name}" for name in self.names)
        for images in self.image_sets:
            yield from filter(None, map(images.file, range(len(images))))
