import os
import shutil
import tempfile

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from hf_jepa import embed
from hf_jepa.cli import main
from hf_jepa.common.errors import UsageError
from hf_jepa.data import reading
from hf_jepa.data.cache import CachedReader
from hf_jepa.data.formats import UnreadableImage
from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.sources.locations import list_source
from hf_jepa.data.table import Item
from hf_jepa.training.loop import TrainingLoop
from tests.helpers import assert_same_run, picture, read_file, tiny_flags, train_tiny


def smooth_photo(seed, size=(400, 300)):
    return picture(seed, 8, 6).resize(size, Image.Resampling.BICUBIC)


def item_of(stored):
    return Item("photo", None, lambda: stored)


def cached_reader(folder, **settings):
    return CachedReader.open(ImageReader(DataSettings(**{"shrink_to": 32, **settings}), 16), folder)


@pytest.fixture
def decoded(monkeypatch):
    """The shapes of the images that are decoded in this process."""
    shapes, decode = [], reading.decode

    def noting(*arguments):
        shapes.append((pixels := decode(*arguments)).shape)
        return pixels

    monkeypatch.setattr(reading, "decode", noting)
    return shapes


@pytest.fixture
def photo(tmp_path):
    smooth_photo(0).save(tmp_path / "photo.jpg", quality=95)
    return tmp_path / "photo.jpg"


@pytest.fixture(scope="module")
def large_photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    for number in range(12):
        smooth_photo(number, (200, 150)).save(root / f"{number}.jpg")
    return root


@pytest.mark.parametrize(("orientation", "shape"), [(1, (3, 32, 42)), (6, (3, 42, 32))])
def test_a_large_jpeg_is_decoded_small_and_upright(orientation, shape, tmp_path, decoded):
    exif = Image.Exif()
    exif[0x0112] = orientation
    smooth_photo(0).save(tmp_path / "photo.jpg", quality=95, exif=exif)
    small, whole = (read_file(tmp_path / "photo.jpg", shrink_to=side) for side in (32, 0))
    assert small.shape == shape
    assert [sorted(each[:2]) for each in decoded] == [[38, 50], [300, 400]]
    resized = torch.nn.functional.interpolate(whole[None].float(), shape[1:], mode="bilinear", antialias=True)[0]
    assert (small - resized).abs().mean() < 6


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("options", [{"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True}])
def test_a_whole_jpeg_has_pillows_pixels(options, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    picture(0, 37, 21).save(tmp_path / "photo.jpg", exif=exif, **options)
    with Image.open(tmp_path / "photo.jpg") as image:
        assert np.array_equal(read_file(tmp_path / "photo.jpg").permute(1, 2, 0), ImageOps.exif_transpose(image))


def test_a_small_image_is_not_enlarged(photo):
    assert torch.equal(read_file(photo, shrink_to=301), read_file(photo))


@pytest.mark.parametrize("settings", [{}, {"high_precision": True}])
@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_image_is_decoded_once_and_reads_the_same(as_bytes, settings, photo, tmp_path, decoded):
    item = item_of(photo.read_bytes() if as_bytes else photo)
    first, second = (cached_reader(tmp_path / "cache", **settings).read(item) for _ in range(2))
    assert len(decoded) == 1
    torch.testing.assert_close([first, second], [read_file(photo, shrink_to=32, **settings)] * 2, atol=0, rtol=0)


def test_other_settings_and_a_changed_file_are_decoded_again(photo, tmp_path):
    before = cached_reader(tmp_path / "cache").read(item_of(photo))
    assert cached_reader(tmp_path / "cache", shrink_to=16).read(item_of(photo)).shape == (3, 16, 21)
    smooth_photo(1).save(photo)
    after = cached_reader(tmp_path / "cache").read(item_of(photo))
    assert torch.equal(after, read_file(photo, shrink_to=32))
    assert not torch.equal(after, before)
    photo.unlink()
    with pytest.raises(UnreadableImage, match="there is no file"):
        cached_reader(tmp_path / "cache").read(item_of(photo))


@pytest.mark.parametrize("damage", ["empty", "cut", "pickle"])
def test_a_damaged_entry_is_replaced(damage, photo, tmp_path):
    reader = cached_reader(tmp_path / "cache")
    expected = reader.read(item_of(photo))
    [entry] = reader.folder.glob("*/*")
    whole = entry.read_bytes()
    if damage == "pickle":
        np.save(entry, np.array([{}]), allow_pickle=True)
    else:
        os.truncate(entry, 0 if damage == "empty" else 500)
    assert torch.equal(reader.read(item_of(photo)), expected)
    assert entry.read_bytes() == whole


def test_half_of_the_free_space_is_left(photo, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100e9))
    reader = cached_reader(tmp_path / "cache")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=49e9))
    with pytest.warns(UserWarning, match="No more images are cached"):
        assert reader.read(item_of(photo)).shape == (3, 32, 42)
    assert not list(reader.folder.iterdir())


@pytest.mark.parametrize("pixels", [{}, {"data.high_precision": True}])
def test_a_cache_changes_no_result(pixels, large_photos, tmp_path, decoded):
    settings = {"objective.crop_scale": "0.3 1", **pixels}
    plain = train_tiny(large_photos, tmp_path / "plain", settings | {"data.temporary_cache": False})
    settings["data.cache_dir"] = tmp_path / "cache"
    assert_same_run(plain, train_tiny(large_photos, tmp_path / "cold", settings | {"dataloader_num_workers": 1}))
    decoded.clear()
    assert_same_run(plain, train_tiny(large_photos, tmp_path / "warm", settings))
    assert len(decoded) == 12  # by the survey


def test_large_images_get_a_cache_that_ends_with_the_run(large_photos, tmp_path, monkeypatch, decoded, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    train_tiny(large_photos, tmp_path / "run")
    assert len(decoded) == 12 + 12
    assert f"shrunk to 128 px, in {tmp_path}" in capsys.readouterr().out
    assert not list(tmp_path.glob("hf_jepa-*"))


def test_a_dry_run_writes_no_cache(large_photos, tmp_path):
    train_tiny(large_photos, tmp_path / "run", {"data.cache_dir": tmp_path / "cache", "dry_run": True})
    assert not list(tmp_path.iterdir())


def test_a_time_budget_times_its_steps_on_a_full_cache(large_photos, tmp_path, monkeypatch):
    entries = []
    monkeypatch.setattr(TrainingLoop, "time_steps", lambda *_: entries.extend(tmp_path.glob("cache/*/*")) or 1.0)
    settings = {"data.cache_dir": tmp_path / "cache", "data.knn_bank_size": 2, "max_minutes": 60}
    train_tiny(large_photos, tmp_path / "run", settings)
    assert len(entries) == 12


def test_filling_takes_its_own_rows_and_stops_in_time(large_photos, tmp_path):
    reader = cached_reader(tmp_path / "filled")
    images = list_source(str(large_photos), reader.settings).splits["train"]
    reader.fill(images, range(1, 12, 2), workers=1, seconds=1e6)
    assert len(list(reader.folder.glob("*/*.npy"))) == 6
    reader.fill(images, range(12), workers=0, seconds=-1)
    assert len(list(reader.folder.glob("*/*.npy"))) == 10  # It stopped after the first eight.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.shrink_to": 8}, "Try --data.shrink_to 32"),
        ({"data.native_crop": True, "data.shrink_to": 64}, "cannot go with shrink_to"),
        ({"data.cache_dir": "{data}/cache"}, "is inside"),
        ({"data.cache_dir": os.devnull}, "cannot make"),
    ],
)
def test_mistakes_are_refused(settings, message, large_photos, tmp_path, capsys):
    settings = {key: str(value).format(data=large_photos) for key, value in settings.items()}
    assert main(["train", *tiny_flags(large_photos, tmp_path / "run", settings)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("native", "side"), [(True, 32), (False, 8)])
def test_embed_refuses_shrinking_that_would_change_what_the_model_sees(native, side, large_photos, tmp_path):
    run = train_tiny(large_photos, tmp_path / "run", {"data.native_crop": native, "max_steps": 0})
    with pytest.raises(UsageError, match="shrink_to"):
        embed(run, large_photos, shrink_to=side)


def test_embed_decodes_small_only_when_asked(finished_run, photo, decoded):
    for options in ({}, {"shrink_to": 32}):
        embed(finished_run, photo.parent, **options)
    assert decoded == [(300, 400, 3), (38, 50, 3)]
