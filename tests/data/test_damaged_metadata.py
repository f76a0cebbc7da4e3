"""A picture's metadata never makes it unreadable, and its orientation survives damage to the rest."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image

from hf_jepa import embed
from hf_jepa.data.decoding import decode
from hf_jepa.data.formats import UnreadableImage
from tests.data.makers import encoded, write_files
from tests.data.test_decoding import COLOUR, FEW_COLOURS, GREY, SMOOTH, tiff, words
from tests.helpers import losses, picture, run_command, tiny_flags, train_tiny

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")


def exif(*entries, tail=b""):
    """Entries are (tag, type, count, value). A value of None points at `tail`."""
    end = 8 + 2 + 12 * len(entries) + 4
    packed = [struct.pack("<HHII", *entry[:3], end if entry[3] is None else entry[3]) for entry in entries]
    return b"II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(packed) + bytes(4) + tail


TURNED = (274, 3, 1, 6)
TURNED_AND_DAMAGED = {
    "a resolution of -1/0": exif(TURNED, (282, 10, 1, None), tail=struct.pack("<ii", -1, 0)),
    "a resolution in words": exif(TURNED, (282, 2, 4, 0x616263), (296, 3, 1, 2)),
    "a maker outside the data": exif((271, 2, 8, 60_000), TURNED),
    "a pointer to nowhere": exif(TURNED, (34665, 4, 1, 60_000)),
    "cut off": exif(TURNED, (282, 5, 1, 0))[:26],
}


def segment(marker, body):
    return struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body


def chunk(name, body, checksum=None):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", checksum or zlib.crc32(name + body))


def jpeg_with(content, *segments):
    return content[:2] + b"".join(segments) + content[2:]


def png_with(content, *chunks, place=33):
    return content[:place] + b"".join(chunks) + content[place:]


def jpeg_with_exif(content, data):
    return jpeg_with(content, segment(0xE1, b"Exif\0\0" + data))


def pixels(stored, least_side=0):
    return decode(stored, 10**6, least_side=least_side)


WITH_EXIF = {
    "JPEG": lambda data: jpeg_with_exif(encoded(SMOOTH, "JPEG"), data),
    "grey JPEG": lambda data: jpeg_with_exif(encoded(SMOOTH.convert("L"), "JPEG"), data),
    "PNG": lambda data: png_with(encoded(COLOUR), chunk(b"eXIf", data)),
    "16-bit PNG": lambda data: png_with(imagecodecs.png_encode(words(COLOUR)), chunk(b"eXIf", data)),
    "WebP": lambda data: encoded(COLOUR, "WEBP", lossless=True, exif=data),
}


@pytest.mark.parametrize("damage", TURNED_AND_DAMAGED)
@pytest.mark.parametrize("kind", WITH_EXIF)
def test_the_orientation_survives_a_damaged_tag(kind, damage):
    for least_side in (0, 8):  # A JPEG that is decoded small takes another path.
        expected = np.rot90(pixels(WITH_EXIF[kind](exif()), least_side), -1)
        assert np.array_equal(pixels(WITH_EXIF[kind](TURNED_AND_DAMAGED[damage]), least_side), expected)


@pytest.mark.parametrize("data", [b"rubbish, not EXIF", b"II*\0", exif((274, 3, 1, 99)), exif((274, 2, 2, 65))])
@pytest.mark.parametrize("kind", WITH_EXIF)
def test_exif_with_no_orientation_to_be_found_changes_nothing(kind, data):
    assert np.array_equal(pixels(WITH_EXIF[kind](data)), pixels(WITH_EXIF[kind](exif())))


DAMAGED_CHUNKS = {
    "a wrong checksum": chunk(b"tEXt", b"Title\0cat", checksum=1),
    "vast text": chunk(b"zTXt", b"Title\0\0" + zlib.compress(bytes(2**21))),
    "a vast profile": chunk(b"iCCP", b"icc\0\0" + zlib.compress(bytes(2**21))),
    "a profile of unknown compression": chunk(b"iCCP", b"icc\0\7rubbish"),
    "a short resolution": chunk(b"pHYs", b"\1"),
    "a short gamma": chunk(b"gAMA", b"\1"),
}


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("damage", DAMAGED_CHUNKS)
def test_a_damaged_png_chunk(damage, place):
    for content in (encoded(FEW_COLOURS), imagecodecs.png_encode(words(COLOUR))):
        damaged = png_with(content, DAMAGED_CHUNKS[damage], chunk(b"eXIf", exif(TURNED)), place=place)
        assert np.array_equal(pixels(damaged), np.rot90(pixels(content), -1))


@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xEE, b"Adobe"), (0xED, b"Photoshop 3.0\x008BIM\4\4")],
)
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_damaged_jpeg_segment(mode, marker, body):
    content = encoded(SMOOTH.convert(mode), "JPEG")
    damaged = jpeg_with_exif(jpeg_with(content, segment(marker, body)), exif(TURNED))
    assert np.array_equal(pixels(damaged), np.rot90(pixels(content), -1))


def test_damaged_exif_in_an_avif():
    (tags := Image.Exif()).update({271: "maker", 274: 6})
    content = encoded(SMOOTH, "AVIF", exif=tags)
    assert pixels(content).shape == (48, 40, 3) and content.count(b"MM\0*") == 1
    assert np.array_equal(pixels(content.replace(b"MM\0*", b"oops")), pixels(content))


@pytest.mark.parametrize(
    "options",
    [
        {"extratags": [(34675, "H", 1, 7), (700, "H", 1, 7)]},
        {"extratags": [(40965, "I", 1, 60_000)]},
        {"description": '{"shape": "round"}', "metadata": None},
        {"description": "ImageJ=1.5\nimages=many\nslices=some", "metadata": None},
    ],
    ids=["numbers for a profile and XMP", "a pointer to nowhere", "no shape", "no counts"],
)
@pytest.mark.parametrize("image", [COLOUR, GREY], ids=["colour", "grey"])
def test_damaged_tiff_tags(image, options):
    assert np.array_equal(pixels(tiff(np.array(image), **options)), np.atleast_3d(image))


def test_a_pil_image_with_a_damaged_tag():
    image = COLOUR.copy()
    image.info["exif"] = TURNED_AND_DAMAGED["a resolution of -1/0"]
    assert np.array_equal(pixels(image), np.rot90(np.array(COLOUR), -1))


def photos(change):
    return {f"{seed}.jpg": change(encoded(picture(seed, 160, 128), "JPEG")) for seed in range(4)}


def test_training_and_embed_read_a_folder_of_them_like_a_clean_one(tmp_path):
    tags = {"clean": exif(TURNED), "damaged": TURNED_AND_DAMAGED["a resolution of -1/0"]}
    for name, data in tags.items():
        write_files(tmp_path / name, photos(lambda content, data=data: jpeg_with_exif(content, data)))
        run = train_tiny(tmp_path / name, tmp_path / f"{name} run", {"data.shrink_to": 32, "max_steps": 2})
    assert losses(tmp_path / "clean run") == losses(tmp_path / "damaged run")
    torch.testing.assert_close(*(embed(run, tmp_path / name).features for name in tags), atol=0, rtol=0)


def test_damaged_pixels_are_still_unreadable(tmp_path):
    with pytest.raises(UnreadableImage):
        pixels(b"\xff\xd8\xff rubbish")
    data = write_files(tmp_path / "data", photos(lambda content: content[:-2000]))
    result = run_command("train", *tiny_flags(data, tmp_path / "run", {"data.shrink_to": 32}))
    assert result.returncode == 2 and "None of the 4" in result.stderr and "truncated" in result.stderr
