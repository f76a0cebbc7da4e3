import io
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from PIL import Image

from hf_jepa.data.formats import UnreadableImage
from tests.data.makers import encoded
from tests.helpers import picture, read_file

COLOUR = picture(0)
GREY = COLOUR.convert("L")
FEW_COLOURS = COLOUR.quantize(16)
SMOOTH = picture(0, 2, 2).resize((48, 40), Image.Resampling.BILINEAR)
DEEP = np.random.default_rng(0).integers(4096, size=(20, 24, 7), dtype=np.uint16)


def words(image):
    return np.array(image).astype(np.uint16) * 257


def tiff(array, **options):
    tifffile.imwrite(content := io.BytesIO(), array, **options)
    return content.getvalue()


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        (path := tmp_path / "写真.JPG").write_bytes(content)
        return read_file(path, **settings)

    return read


def tensor(image):
    return torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)


WAYS = {
    **{kind: (COLOUR, encoded(COLOUR, kind, lossless=True)) for kind in ("PNG", "BMP", "TIFF", "WEBP", "PPM")},
    "grey": (GREY, encoded(GREY)),
    "grey and alpha": (GREY, encoded(GREY.convert("LA"))),
    "grey and alpha TIFF": (GREY, encoded(GREY.convert("LA"), "TIFF")),
    "one bit": (GREY.convert("1"), encoded(GREY.convert("1"), "TIFF", compression="group4")),
    "palette": (FEW_COLOURS, encoded(FEW_COLOURS, transparency=0)),
    "palette TIFF": (FEW_COLOURS, encoded(FEW_COLOURS, "TIFF")),
    "animated GIF": (FEW_COLOURS, encoded(FEW_COLOURS, "GIF", save_all=True, append_images=[GREY])),
    "several colour pages": (COLOUR, encoded(COLOUR, "TIFF", save_all=True, append_images=[picture(1)])),
    "alpha": (COLOUR, encoded(COLOUR.convert("RGBA"))),
    "alpha TIFF": (COLOUR, encoded(COLOUR.convert("RGBA"), "TIFF", compression="tiff_lzw")),
    "CMYK": (COLOUR, encoded(COLOUR.convert("CMYK"), "TIFF")),
    "planar TIFF": (COLOUR, tiff(np.moveaxis(np.array(COLOUR), -1, 0), photometric="rgb", planarconfig="separate")),
    "16-bit grey": (GREY, encoded(Image.fromarray(words(GREY)))),
    "16-bit big-endian TIFF": (GREY, tiff(words(GREY), byteorder=">")),
    "16-bit colour": (COLOUR, imagecodecs.png_encode(words(COLOUR))),
    "16-bit colour TIFF": (COLOUR, tiff(words(COLOUR), compression="lzw")),
    "16-bit PGM": (GREY, b"P5 24 20 65535\n" + words(GREY).astype(">u2").tobytes()),
    "16-bit min-is-white": (GREY, tiff(65535 - words(GREY), photometric="miniswhite")),
    "16-bit alpha": (COLOUR, tiff(words(COLOUR.convert("RGBA")))),
    "16-bit CMYK": (COLOUR, tiff(words(COLOUR.convert("CMYK")), photometric="separated")),
    "palette pages": (FEW_COLOURS, encoded(FEW_COLOURS, "TIFF", save_all=True, append_images=[FEW_COLOURS])),
    "float": (GREY, tiff(np.array(GREY, dtype=np.float32) / 255)),
    "npy": (COLOUR, npy(np.array(COLOUR))),
    "npy, channels first": (COLOUR, npy(np.moveaxis(np.array(COLOUR), -1, 0))),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_picture_is_the_same_however_it_was_saved(way, read):
    image, content = WAYS[way]
    assert torch.equal(read(content), tensor(image))


@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("AVIF", "RGB"), ("HEIF", "RGB")])
def test_lossy_formats_come_close(kind, mode, read):
    pillow_heif.register_heif_opener()
    assert (read(encoded(SMOOTH.convert(mode), kind, quality=95)).float() - tensor(SMOOTH)).abs().mean() < 3


UNDONE_BY = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


@pytest.mark.parametrize("orientation", UNDONE_BY)
def test_exif_rotation(orientation, read):
    (exif := Image.Exif())[274] = orientation
    turned, smooth = (image.transpose(Image.Transpose[UNDONE_BY[orientation]]) for image in (COLOUR, SMOOTH))
    for kind in ("PNG", "TIFF", "WEBP"):
        assert torch.equal(read(encoded(turned, kind, exif=exif, lossless=True)), tensor(COLOUR))
    assert torch.equal(read(tiff(words(turned), extratags=[(274, "H", 1, orientation)])), tensor(COLOUR))
    assert (read(encoded(smooth, "JPEG", exif=exif, quality=95)).float() - tensor(SMOOTH)).abs().mean() < 3


def test_heic_without_its_extra_names_it(read, monkeypatch):
    pillow_heif.register_heif_opener()
    content = encoded(SMOOTH, "HEIF")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImage, match="heic extra"):
        read(content)


@pytest.mark.parametrize("bands", [2, 4, 7])
@pytest.mark.parametrize(
    "save",
    [
        npy,
        lambda array: npy(np.moveaxis(array, -1, 0)),
        lambda array: tiff(array, photometric="minisblack", planarconfig="contig"),
        lambda array: tiff(np.moveaxis(array, -1, 0), photometric="minisblack", planarconfig="separate"),
        lambda array: tiff(np.moveaxis(array, -1, 0), imagej=True),
        tiff,
    ],
)
def test_bands_keep_every_bit(bands, save, read):
    expected = torch.from_numpy(DEEP[..., :bands] / np.float32(65535)).permute(2, 0, 1)
    assert torch.equal(read(save(DEEP[..., :bands]), num_channels=bands, high_precision=True), expected)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_png_keeps_every_bit(channels, read):
    expected = torch.from_numpy(DEEP[..., : 3 if channels > 2 else 1] / np.float32(65535)).permute(2, 0, 1)
    content = imagecodecs.png_encode(DEEP[..., :channels].copy())
    assert torch.equal(read(content, high_precision=True), expected.expand(3, -1, -1))


def test_a_window_scales_and_clips(read):
    scan = np.array([[-2000, -1000, -500, 1000, 3000]], dtype=np.int16)
    assert read(tiff(scan), high_precision=True, intensity_window=(-1000, 1000))[0, 0].tolist() == [0, 0, 0.25, 1, 1]


def test_missing_values_become_zero(read):
    assert read(npy(np.array([[np.nan, np.inf, 280.0]])), high_precision=True)[0, 0].tolist() == [0, 0, 280]


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
        + chunk(b"IDAT", b"x")
    )


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "an empty file"),
        (b"<html>", "not an image"),
        (encoded(SMOOTH, "JPEG")[:-100], "truncated"),
        (npy(np.array([[{}]])), "type object is not an image"),
        (npy(np.zeros(3)), "is not an image"),
        (npy(DEEP), "7 channels"),
        (png_header(60_000, 60_000), "over data.max_pixels"),
        (npy(np.zeros((1, 1))).replace(b"(1, 1), }" + b" " * 10, b"(900000, 900000), }"), "over data.max_pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_says_why(content, reason, read):
    with pytest.raises(UnreadableImage, match=reason):
        read(content)


@pytest.mark.parametrize(
    "content", [encoded(COLOUR), tiff(DEEP), tiff(DEEP[..., 0]), imagecodecs.png_encode(words(COLOUR))], ids=len
)
def test_the_pixel_limit_holds_for_every_decoder(content, read):
    with pytest.raises(UnreadableImage, match="max_pixels"):
        read(content, max_pixels=400)
