import numpy as np
import pytest

from hf_jepa import Recipe
from hf_jepa.common.machine import Machine
from hf_jepa.data.cache import MemoryCache
from hf_jepa.data.reading import CENTRE, ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.table import Item
from hf_jepa.run.cache import memory_cache
from tests.helpers import assert_same_weights, picture, train_tiny

READER = ImageReader(DataSettings())


@pytest.mark.parametrize(("room", "is_kept"), [(10_000, True), (2000, False)])
def test_a_file_that_fits_is_decoded_once_and_cannot_be_overwritten(tmp_path, room, is_kept):
    cache, item = MemoryCache(room), Item("a", None, lambda: tmp_path / "a.png")
    picture(0).save(item.fetch())
    cache.read(READER, item, CENTRE).zero_()
    picture(1).save(item.fetch())
    assert np.array_equal(cache.read(READER, item, CENTRE).permute(1, 2, 0), picture(0 if is_kept else 1))


def test_the_pixels_of_a_random_transform_are_not_kept():
    cache, pictures = MemoryCache(10_000), iter([picture(0), picture(1)])
    first, second = (cache.read(READER, Item("a", None, lambda: next(pictures)), CENTRE) for _ in range(2))
    assert not first.equal(second) and not cache.images


def test_it_keeps_no_more_images_than_the_data_set_has(tmp_path):
    cache = MemoryCache(10_000, most_images=2)
    for number in range(4):
        picture(number).save(tmp_path / "a.png")
        image = cache.read(READER, Item("a", None, (tmp_path / "a.png").read_bytes), CENTRE)
        assert np.array_equal(image.permute(1, 2, 0), picture(number))
    assert len(cache.images) == 2


def test_a_run_gives_it_room_for_every_image():
    cache = memory_cache(Recipe(), 50, Machine("cpu", "CPU", 1, 10**9, host_memory=10**9))
    assert (cache.most_images, cache.bytes_per_image) == (50, 3e6)


def test_a_run_is_the_same_without_it(photos, tmp_path, monkeypatch):
    settings = {"objective.name": "lejepa", "max_steps": 20}
    cached = train_tiny(photos, tmp_path / "cached", settings)
    monkeypatch.setattr("hf_jepa.run.cache.MEMORY_SHARE", 0)
    assert_same_weights(cached, train_tiny(photos, tmp_path / "plain", settings))
