from collections import Counter
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_jepa.common.errors import JepaError
from hf_jepa.data import streams
from hf_jepa.data.loading import BatchLayout
from hf_jepa.data.samplers import ShuffledSampler
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.streams import Stream, StreamSampler
from hf_jepa.data.table import Item, SampleTable

SEEDS = st.integers(0, 2**40)
SHARD_SIZES = st.lists(st.integers(0, 12), min_size=1, max_size=6).filter(sum)


def shard(number, size, opened=None):
    for row in range(size):
        if opened is not None:
            opened.append(row)
        yield Item((number, row), None, None)


def stream_sampler(sizes, readers=1, turn=1, buffer=4, bookmarks=None, read=None):
    stream = Stream([partial(shard, number, size, read) for number, size in enumerate(sizes)])
    settings = DataSettings(num_readers=readers, reader_turn=turn, shuffle_buffer=buffer)
    return StreamSampler(stream, SampleTable.of([]), settings, dict(bookmarks or {}), "0")


def ids_at(sampler, positions, seed=0):
    return [next(sampler.items_at(position, seed)).id for position in positions]


@given(st.integers(1, 60), SEEDS, st.integers(0, 10**9))
def test_every_epoch_is_a_permutation_that_depends_on_the_position_alone(size, seed, epoch):
    images = SampleTable.of([Item(index, None, None) for index in range(size)])
    positions = range(epoch * size, (epoch + 2) * size)
    order = ids_at(ShuffledSampler(images), positions, seed)
    assert sorted(order[:size]) == sorted(order[size:]) == list(range(size))
    assert ids_at(ShuffledSampler(images), reversed(positions), seed) == order[::-1]
    assert size < 12 or order[:size] != order[size:]


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 4), st.integers(0, 1000))
def test_the_processes_share_each_global_batch_exactly(batch, passes, processes, step):
    layouts = [BatchLayout(batch, passes, processes, rank) for rank in range(processes)]
    firsts = [layout.first_position(step * passes + micro) for layout in layouts for micro in range(passes)]
    size = layouts[0].global_batch
    assert sorted(first + offset for first in firsts for offset in range(batch)) == list(
        range(step * size, (step + 1) * size)
    )


@given(SHARD_SIZES, st.integers(1, 9), SEEDS)
def test_one_reader_gives_every_image_once_in_each_pass(sizes, buffer, seed):
    everything = sorted((number, row) for number, size in enumerate(sizes) for row in range(size))
    order = ids_at(stream_sampler(sizes, buffer=buffer), range(2 * sum(sizes)), seed)
    assert sorted(order[: sum(sizes)]) == sorted(order[sum(sizes) :]) == everything


@pytest.mark.parametrize(("shards", "readers"), [(4, 4), (8, 4), (1, 4), (2, 4)])
def test_readers_of_even_shards_do_not_overlap(shards, readers):
    assert len(set(ids_at(stream_sampler([12] * shards, readers, turn=3), range(12 * shards)))) == 12 * shards


@pytest.mark.parametrize("readers", [2, 3, 8])
def test_images_of_uneven_shards_are_seen_equally_often(readers):
    counts = Counter(ids_at(stream_sampler([1, 0, 5, 30], readers, turn=2), range(36 * 300)))
    assert len(counts) == 36 and min(counts.values()) > 270 and max(counts.values()) < 330


@given(
    SHARD_SIZES, st.integers(1, 5), st.integers(1, 4), st.integers(1, 9), SEEDS, st.integers(0, 60), st.integers(1, 4)
)
def test_a_stream_resumes_exactly_under_any_split(sizes, readers, turn, buffer, seed, stop, stride):
    make = partial(stream_sampler, sizes, readers, turn, buffer)
    unbroken = ids_at(make(), range(stop + 40), seed)
    ids_at(stopped := make(), range(stop), seed)
    assert ids_at(make(stopped.bookmarks), range(stop, stop + 40, stride), seed) == unbroken[stop::stride]


def test_a_resume_reads_no_more_than_the_current_shard():
    ids_at(stopped := stream_sampler([50] * 20), range(800))
    ids_at(stream_sampler([50] * 20, bookmarks=stopped.bookmarks, read=(read := [])), [800])
    assert 0 < len(read) <= 50 + 8


@pytest.mark.parametrize("outages", [2, 99])
def test_a_stream_that_breaks_is_opened_again_where_it_was(outages, monkeypatch):
    monkeypatch.setattr(streams, "RETRY_SECONDS", (0, 0, 0))
    failures = [ConnectionError("reset")] * outages

    def flaky():
        for item in shard(0, 10):
            if item.id[1] == 6 and failures:
                raise failures.pop()
            yield item

    sampler = stream_sampler([10])
    sampler.stream = Stream([flaky])
    if outages > 3:
        with pytest.raises(JepaError, match="broke off: reset"):
            ids_at(sampler, range(10))
    else:
        assert ids_at(sampler, range(10)) == ids_at(stream_sampler([10]), range(10))
