"""Missing data, and stacks of pages."""

import io

import numpy as np
import pytest
import tifffile
import torch
import yaml

from hf_jepa.data.reading import ImageReader
from hf_jepa.data.settings import DataSettings
from hf_jepa.data.table import Item
from tests.data.makers import write_files
from tests.data.test_damaged_metadata import pixels
from tests.data.test_decoding import COLOUR, npy, tiff
from tests.helpers import losses, train_tiny

LOWEST = float(np.finfo(np.float32).min)
RANDOM = np.random.default_rng(0)
FIELD = RANDOM.uniform(0, 0.4, (20, 24)).astype(np.float32)
GAPS = RANDOM.random(FIELD.shape) < 0.03
PLANES = RANDOM.integers(256, size=(6, 20, 24), dtype=np.uint8)


def read(stored, **settings):
    reader = ImageReader(DataSettings(**{"high_precision": True, **settings}), 16)
    return reader.read(Item(0, None, lambda: stored))


def with_gaps(values, marker):
    return np.where(GAPS, np.array(marker, values.dtype), values)


def tagged(values, text, **options):
    return tiff(values, extratags=[(42113, "s", 0, text)], **options)


def appended(pages, **options):
    with tifffile.TiffWriter(content := io.BytesIO()) as writer:
        for page in pages:
            writer.write(page, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    "stored",
    [
        tagged(with_gaps(FIELD, -9999), "-9999"),
        tagged(with_gaps(FIELD, -0.1), "-0,1"),
        tagged(with_gaps(FIELD, LOWEST), repr(LOWEST)),
        tagged(with_gaps(FIELD, LOWEST), "-3.40282e+38"),
        tagged(with_gaps(FIELD.astype(float), np.finfo(float).min), "-1.7976931348623157e+308"),
        tiff(with_gaps(FIELD, LOWEST)),
        npy(with_gaps(FIELD, -9999)),
        npy(with_gaps(FIELD, 9.96921e36)),
        torch.from_numpy(with_gaps(FIELD, -32768)),
        np.ma.masked_array(FIELD, GAPS),
    ],
    ids=lambda stored: type(stored).__name__,
)
@pytest.mark.parametrize("settings", [{}, {"intensity_window": (-1, 1)}, {"native_crop": True}], ids=str)
@pytest.mark.filterwarnings("error")
def test_no_data_is_read_as_nan_is(stored, settings, caplog):
    assert torch.equal(read(stored, **settings), read(with_gaps(FIELD, np.nan), **settings))
    assert not caplog.records


@pytest.mark.parametrize(("dtype", "marker"), [("uint8", 255), ("uint16", 65535), ("int16", -100), ("int32", 77_777)])
def test_no_data_in_whole_numbers(dtype, marker):
    values = (FIELD * 500).astype(dtype)
    stored = tagged(with_gaps(values, marker), str(marker))
    assert torch.equal(read(stored), read(with_gaps(values, 0)))
    assert torch.equal(read(stored, intensity_window=(-200, 200))[0] == 0, torch.from_numpy(GAPS))


def test_no_data_is_per_band_but_a_colour_keeps_its_channels():
    bands = np.stack([with_gaps(FIELD, -5), FIELD], axis=-1)
    image = read(tagged(bands, "-5", photometric="minisblack", planarconfig="contig"), num_channels=2)
    assert np.array_equal(image, [with_gaps(FIELD, 0), FIELD])
    white_and_red = np.array([[[255, 255, 255], [255, 0, 0]]], np.uint8)
    assert read(tagged(white_and_red, "255"), high_precision=False)[:, 0].T.tolist() == [[0, 0, 0], [255, 0, 0]]


def test_a_usual_marker_among_values_like_it_is_a_value():
    depths = np.array([[-9999.0, -9500, -20]], np.float32)
    assert np.array_equal(read(npy(depths))[0], depths)


def test_no_data_trains_as_nan_does(tmp_path):
    fields = [np.roll(FIELD, shift) for shift in range(4)]
    for marker in (np.nan, LOWEST):
        files = {f"{n}.tif": tagged(with_gaps(field, marker), repr(marker)) for n, field in enumerate(fields)}
        run = train_tiny(write_files(tmp_path / str(marker), files), tmp_path / f"run{marker}", {"max_steps": 2})
    assert yaml.safe_load((run / "recipe.yaml").read_text())["data"]["image_std"][0] == pytest.approx(0.12, abs=0.01)
    assert losses(run) == losses(tmp_path / "runnan")


HYPERSTACK = PLANES.reshape(2, 3, 20, 24)
STACKS = {
    "appended": appended(PLANES),
    "appended with an axis of one": appended(PLANES[:, None]),
    "appended in threes": appended(HYPERSTACK, photometric="minisblack"),
    "ImageJ": tiff(HYPERSTACK, imagej=True),
    "ImageJ in one page": tiff(HYPERSTACK, imagej=True, truncate=True),
    "ImageJ with a palette": tiff(PLANES, imagej=True, colormap=np.tile(np.arange(256, dtype="u2") * 257, (3, 1))),
    "OME": tiff(HYPERSTACK, ome=True, photometric="minisblack"),
}


@pytest.mark.parametrize("way", STACKS)
@pytest.mark.filterwarnings("error")
def test_every_grey_plane_is_a_channel(way):
    assert np.array_equal(pixels(STACKS[way]), np.moveaxis(PLANES, 0, -1))


def test_more_planes_than_columns():
    planes = PLANES.repeat(5, axis=0)
    assert np.array_equal(pixels(tiff(planes, imagej=True)), np.moveaxis(planes, 0, -1))


@pytest.mark.filterwarnings("error")
def test_previews_and_masks_are_no_channels():
    with tifffile.TiffWriter(content := io.BytesIO()) as writer:
        writer.write(FIELD, metadata=None)
        writer.write(GAPS, subfiletype=4, photometric="mask", metadata=None)
        writer.write(FIELD[::2, ::2], subfiletype=1, metadata=None)
    assert np.array_equal(pixels(content.getvalue()), FIELD[..., None])


@pytest.mark.parametrize("pages", [[FIELD, FIELD[:9]], [np.array(COLOUR)] * 2], ids=["other sizes", "colours"])
def test_pages_are_not_left_out_in_silence(pages):
    with pytest.warns(UserWarning, match="TIFF pages are left out"):
        assert np.array_equal(pixels(appended(pages)), np.atleast_3d(pages[0]))
