"""Decoding a TIFF: an ordinary picture, several bands, or a stack of grey pages, which count as channels."""

import logging
import math
import warnings
from contextlib import suppress
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from .arrays import channels_last, check_array, masked, where_equal
from .formats import UnreadableImage, check_pixels
from .metadata import upright
from .pictures import read_picture

NO_DATA_TAG = 42113  # GDAL's
COLOURS = {PHOTOMETRIC.RGB: 3, PHOTOMETRIC.YCBCR: 3, PHOTOMETRIC.CIELAB: 3, PHOTOMETRIC.SEPARATED: 4}
WIDEST_ROW_OF_BANDS = 16

# The tag is parsed here. tifffile would complain of the lowest float32 each time that a file is opened.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


def read_tiff(file: IO[bytes], max_pixels: int, channels: int | None) -> np.ndarray:
    try:
        with open_tiff(file) as tiff:
            return _read(tiff, file, max_pixels, channels)
    except (ValueError, ImportError, KeyError) as error:
        if "imagecodecs" in str(error):
            advice = "this compression needs the tiff extra of hf_jepa: pip install imagecodecs"
            raise UnreadableImage(advice) from error
        raise


def open_tiff(file: IO[bytes]) -> tifffile.TiffFile:
    file.seek(0)
    return tifffile.TiffFile(file)


def no_data_marker(page: Any) -> float | None:
    with suppress(ValueError):  # There is no such tag, or no number in it.
        return float(str(page.tags.valueof(NO_DATA_TAG)).replace(",", "."))
    return None


def _read(tiff: Any, file: IO[bytes], max_pixels: int, channels: int | None) -> np.ndarray:
    parts = _parts(tiff)
    page = parts[0].keyframe
    is_one_page = len(parts) == 1 and parts[0].size == page.size
    if is_one_page and _is_picture(page, channels):
        return _read_picture(page, file, max_pixels)
    check_pixels(sum(part.size for part in parts) * (3 if is_one_page and page.samplesperpixel == 1 else 1), max_pixels)
    bands = [_bands(part, channels) for part in parts]
    pixels = upright(bands[0] if len(bands) == 1 else np.concatenate(bands, axis=-1), _orientation(page))
    check_array(pixels.shape, pixels.dtype, max_pixels)
    colours, marker = _as_colours(pixels, page, channels), no_data_marker(page)
    return colours if marker is None else masked(colours, where_equal(pixels[..., : colours.shape[-1]], marker))


def _parts(tiff: Any) -> list[Any]:
    """The pages to read, or the one series that holds them all. Previews and masks are no part of the image."""
    try:
        series = tiff.series
        first = series[0].keyframe
    except Exception:  # The description of the pages is damaged, and the pages may not be.
        series, first = [], tiff.pages.first
    series = [each for each in series if _is_content(each.keyframe, first)]
    if len(series) == 1 and _is_stackable(first):
        return series
    pages = [page for page in (each.aspage() for each in tiff.pages) if _is_content(page, first)]
    alike = [page for page in pages if (page.shape, page.dtype) == (first.shape, first.dtype) and _is_stackable(page)]
    parts = alike if _is_stackable(first) else [first]
    if len(parts) < len(pages):
        warnings.warn(
            "Some TIFF pages are left out: pages after the first are read only if they are grey, and of its size and "
            "type. Save the others as files of their own to use them.",
            stacklevel=1,
        )
    return parts


def _is_content(page: Any, first: Any) -> bool:
    return page.offset == first.offset or not (page.is_reduced or page.is_mask)


def _is_stackable(page: Any) -> bool:
    """Whether a page holds measurements, and not colours. In an ImageJ stack, a palette only tints them on screen."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return page.parent.is_imagej and len(page.parent.pages) > 1
    return page.photometric not in COLOURS and not any(page.extrasamples)


def _is_picture(page: Any, channels: int | None) -> bool:
    """Whether a page holds colours or one grey plane, which Pillow reads, rather than bands."""
    if page.samplesperpixel == 1:
        plain = ("bool", "uint8") if page.photometric == PHOTOMETRIC.MINISWHITE else ("bool", "uint8", "uint16")
        return page.dtype is not None and page.dtype.name in plain
    if page.bitspersample != 8 or page.sampleformat != 1 or (channels == page.samplesperpixel != 3):
        return False
    alphas = sum(extra != 0 for extra in page.extrasamples)
    return alphas <= 1 and COLOURS.get(page.photometric, 1) + alphas == page.samplesperpixel


def _read_picture(page: Any, file: IO[bytes], max_pixels: int) -> np.ndarray:
    check_pixels(3 * page.imagewidth * page.imagelength, max_pixels)
    try:
        pixels = read_picture(file, "TIFF", max_pixels)
    except Exception:  # Pillow stops at damaged metadata, which tifffile skips.
        if page.photometric == PHOTOMETRIC.CIELAB:  # Only Pillow converts it.
            raise
        pixels = upright(_picture_without_pillow(page), _orientation(page))
    if (marker := no_data_marker(page)) is None or page.photometric == PHOTOMETRIC.PALETTE:
        return pixels
    # Where only one channel has the marker, such as 255, it is part of a colour.
    return masked(pixels, np.atleast_3d(where_equal(pixels, marker).all(axis=-1)))


def _picture_without_pillow(page: Any) -> np.ndarray:
    if page.dtype == bool and page.photometric == PHOTOMETRIC.MINISWHITE:
        return ~_bands(page, None)
    if page.photometric == PHOTOMETRIC.PALETTE:
        return (page.colormap.T[page.asarray().astype(int)] >> 8).astype(np.uint8)
    return _as_colours(_bands(page, None)[..., : COLOURS.get(page.photometric, 1)], page, None)


def _bands(part: Any, channels: int | None) -> np.ndarray:
    """Decode a page or a series to (height, width, channels). Every other axis, such as depth, counts as channels."""
    array, axes = part.asarray(), part.axes
    squeezed = array.squeeze() if array.ndim > 3 else array
    if squeezed.ndim == 3 and "S" not in axes and _may_be_rows(part.keyframe):
        return channels_last(squeezed, channels)
    array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
    return array.reshape(*array.shape[:2], math.prod(array.shape[2:]))


def _may_be_rows(page: Any) -> bool:
    """Whether the pages may be the rows of an array (height, width, bands), which is how tifffile writes one."""
    has_named_axes = page.parent.is_imagej or page.parent.is_ome
    is_by_tifffile = page.is_shaped or "tifffile" in str(page.software)
    return page.imagewidth <= WIDEST_ROW_OF_BANDS or (is_by_tifffile and not has_named_axes)


def _as_colours(array: np.ndarray, page: Any, channels: int | None) -> np.ndarray:
    """Convert the samples of an ordinary picture to grey or RGB. Multi-band data is left unchanged."""
    if page.photometric == PHOTOMETRIC.MINISWHITE and array.shape[-1] == 1 and array.dtype.kind == "u":
        return ~array
    if array.dtype.kind != "u" or array.shape[-1] != 4 or channels == 4:
        return array
    white = np.iinfo(array.dtype).max
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return ((white - array[..., :3]) * ((white - array[..., 3:]) / white)).round().astype(array.dtype)
    # Many writers mark any fourth band as alpha, so it counts as that only when it is opaque.
    has_alpha = page.photometric == PHOTOMETRIC.RGB and (channels == 3 or (array[..., 3] == white).all())
    return array[..., :3] if has_alpha else array


def _orientation(page: Any) -> Any:
    return page.tags.valueof("Orientation", 1)
