"""Streamed data: it can only be read in sequence, but each position in a run still maps to a fixed sample."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tenacity

from ..common.errors import JepaError, first_line
from .rng import Purpose, generator
from .samplers import Bookmarks, substitutes
from .settings import DataSettings
from .table import TRAIN, Item, SampleTable

Shard = Callable[[], Iterator[Item]]  # picklable; gives the same items each time, fetched but not decoded

HEAD_SHARDS = 4
HEAD_BYTES = 256 * 2**20
RETRY_SECONDS = (1, 4, 16)


@dataclass(frozen=True, eq=False)
class Stream:
    shards: Sequence[Shard]
    class_names: Sequence[str] = ()  # if its metadata has them
    split: str = TRAIN

    def items(self) -> Iterator[Item]:
        """Yield every item once, in the stored order."""
        return (item for shard in self.shards for item in shard())

    def head(self, images: int) -> SampleTable:
        """The first images of a few shards, which represent the stream in data statistics and evaluation."""
        held: list[Item] = []
        spread = min(HEAD_SHARDS, len(self.shards))
        for number, shard in enumerate(self.shards[:: len(self.shards) // spread][:spread], start=1):
            size = 0
            for item in itertools.islice(shard(), math.ceil(images * number / spread) - len(held)):
                held.append(item)
                size += getattr(item.fetch, "size", 0)
                if size > HEAD_BYTES / spread:
                    break
        # The chosen shards may all be empty.
        return SampleTable.of(held or itertools.islice(self.items(), images))

    def with_labels_rewritten(self, rewrite: Callable[[str], str | None] | None) -> "Stream":
        shards = [partial(_rewritten, shard, rewrite) for shard in self.shards]
        return Stream(shards, self.class_names if rewrite else (), self.split)


def _rewritten(shard: Shard, rewrite: Callable[[str], str | None] | None) -> Iterator[Item]:
    return (item._replace(label=rewrite(item.label) if rewrite and item.label else None) for item in shard())


class StreamSampler:
    """Samples a stream through `num_readers` readers, which take turns to supply `reader_turn` positions.

    By default each loader worker has one reader, and each micro-batch is one turn. Any other layout gets the same
    images, at the price of reading some of them twice.
    """

    def __init__(
        self, stream: Stream, head: SampleTable, settings: DataSettings, bookmarks: Bookmarks, name: str
    ) -> None:
        self.stream = stream
        self.head = head
        self.settings = settings
        self.bookmarks = bookmarks
        self.name = name
        self._readers: dict[int, _Reader] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}  # They hold open files.

    def items_at(self, position: int, seed: int) -> Iterator[Item]:
        turn, offset = divmod(position, self.settings.reader_turn)
        own_turn, number = divmod(turn, self.settings.num_readers)
        index, key = own_turn * self.settings.reader_turn + offset, f"{self.name}/{number}"

        reader = self._readers.get(number)
        if reader is None or reader.bookmark[0] > index:
            bookmark = self.bookmarks.get(key)
            start = bookmark if bookmark and bookmark[0] <= index else [0, number, 0]
            reader = self._readers[number] = _Reader(self.stream, self.settings, seed, start)
        while index >= reader.bookmark[0] + len(reader.buffer):
            reader.refill()
        self.bookmarks[key] = reader.bookmark

        yield reader.buffer[index - reader.bookmark[0]]
        yield from substitutes(SampleTable.of(reader.buffer), position, seed)
        yield from substitutes(self.head, position, seed)


class _Reader:
    """Reads every `num_readers`-th shard of an endless list of shards, which is reshuffled for each pass.

    So no reader ever runs dry, and short shards are read no more often than long ones. With fewer shards than
    readers, each shard is listed as several interleaved pieces.
    """

    def __init__(self, stream: Stream, settings: DataSettings, seed: int, bookmark: list[int]) -> None:
        self.shards = stream.shards
        self.settings = settings
        self.seed = seed
        self.cuts = math.ceil(settings.num_readers / len(self.shards))
        self.pieces_per_pass = self.cuts * len(self.shards)
        self.bookmark = bookmark  # where `buffer` starts: [images before it, piece, images of that piece before it]
        self.buffer: list[Item] = []
        _, self.piece, self.offset = bookmark
        self.items = self._open()
        # Every failure is tried again, because most are the network's, and each library has its own errors.
        self.retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(1 + len(RETRY_SECONDS)),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_SECONDS)),
            before_sleep=self._reopen,
            reraise=True,
        )

    def refill(self) -> None:
        """Read and shuffle a whole new buffer, so that a resumed run can rebuild it from the bookmark alone."""
        self.bookmark = [self.bookmark[0] + len(self.buffer), self.piece, self.offset]
        self.buffer, this_pass = [], self.piece // self.pieces_per_pass
        while len(self.buffer) < self.settings.shuffle_buffer and self.piece // self.pieces_per_pass == this_pass:
            if item := self._next():
                self.buffer.append(item)
                self.offset += 1
            else:
                self.piece, self.offset = self.piece + self.settings.num_readers, 0
                self.items = self._open()
        generator(self.seed, Purpose.BUFFER, *self.bookmark).shuffle(self.buffer)

    def _open(self) -> Iterator[Item]:
        this_pass, place = divmod(self.piece, self.pieces_per_pass)
        shard, cut = divmod(
            int(generator(self.seed, Purpose.ORDER, this_pass).permutation(self.pieces_per_pass)[place]), self.cuts
        )
        yield from itertools.islice(self.shards[shard](), cut + self.offset * self.cuts, None, self.cuts)

    def _next(self) -> Item | None:
        try:
            return self.retrying(lambda: next(self.items, None))
        except Exception as error:
            raise JepaError(
                f"The stream broke off: {first_line(error)}. Go on with --resume_from_checkpoint auto."
            ) from error

    def _reopen(self, _: tenacity.RetryCallState) -> None:
        self.items = self._open()
