"""The fixed samples and sentences on which a dual encoder is measured as it trains."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ...data.captions import NO_CAPTION
from ...data.image_set import ImageSet
from ...data.reading import ImageReader
from ...data.rng import Purpose, generator
from ...data.unreadable import UnreadableFiles
from ..features.eval_subset import monitor_sizes, read_views, rows_of_views
from .tasks import Candidates, TextTasks


class TextMonitor:
    """As `Monitor`, it shares its samples out among the processes, and all must make every call."""

    def __init__(self, train: ImageSet, held_out: ImageSet | None, reader: ImageReader, prompts: Sequence[str]) -> None:
        images, settings = held_out or train, reader.settings
        self.has_held_out = held_out is not None
        candidates = Candidates.open(images, settings)
        chosen = generator(0, Purpose.SUBSET).permutation(len(images))[: monitor_sizes(reader)[1]].tolist()
        items = {row: images.item(row) for row in chosen}
        usable = {row: item for row, item in items.items() if item.captions or item.label}
        read, self.views, failed = read_views(list(usable.values()), reader)
        rows = [row for row, item in usable.items() if item.name not in failed]
        self.tasks = TextTasks(read, rows, candidates, images.labels.names if images.labels else (), prompts, settings)

        needs_caption = self.tasks.captioned or not self.tasks.labelled
        self.unreadable = failed | {
            item.name: NO_CAPTION for item in items.values() if needs_caption and not item.captions
        }
        if not self.tasks:
            raise UnreadableFiles(0, self.unreadable).error(
                f"Too few {settings.noun} can be read to measure the run on"
            )

    def measure(
        self, embed_pixels: Callable[[Tensor], Tensor], embed_texts: Callable[[Sequence[str]], Tensor], batch_size: int
    ) -> dict[str, float]:
        return self.tasks.scores(rows_of_views(embed_pixels, [self.views], batch_size), embed_texts)
