"""Which images the first version of the caches may hold wrongly. What it holds of all others is still used."""

from contextlib import suppress
from typing import IO, Any

import numpy as np
import torch

from .arrays import npy_shape_and_dtype
from .decoding import is_file, open_file
from .formats import HEADER_BYTES, format_of
from .no_data import with_markers_masked
from .orientation import orientation_of, pillows_orientation
from .pictures import open_picture
from .tiffs import no_data_marker, open_tiff


def may_have_been_misread(stored: Any) -> bool:
    """Whether version 1 may have read other pixels than today's decoder does. Only a file's header is read.

    It took markers of missing data for values, read one page of some stacks, and lost orientations in damaged EXIF.
    """
    if isinstance(stored, np.ndarray | torch.Tensor):
        return np.ma.is_masked(with_markers_masked(np.asanyarray(stored)))
    if is_file(stored):
        with suppress(Exception), open_file(stored) as file:  # What fails here failed then, and was never cached.
            return _may_have_misread_file(file)
    return False


def _may_have_misread_file(file: IO[bytes]) -> bool:
    kind = format_of(file.read(HEADER_BYTES))
    if kind == "NPY":
        return _may_hold_markers(npy_shape_and_dtype(file)[1])
    if kind == "TIFF":
        with open_tiff(file) as tiff:
            page = tiff.pages.first
            is_stack = len(tiff.pages) > 1 or tiff.is_imagej
            return is_stack or no_data_marker(page) is not None or _may_hold_markers(np.dtype(page.dtype))
    if kind in ("JPEG", "PNG", "WEBP"):
        image = open_picture(file, kind)
        return "exif" in image.info and orientation_of(image) != pillows_orientation(image)
    return False


def _may_hold_markers(dtype: np.dtype) -> bool:
    return dtype.kind not in "bu" or dtype.itemsize > 2
