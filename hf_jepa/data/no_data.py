"""Masking the values that stand for "no data", so that they are not taken for measurements."""

import numpy as np

# Programs fill gaps with these, and often record nowhere that they did.
USUAL_MARKERS = (-999, -9999, -99_999, -999_999, -(2**15) + 1, -(2**15), -(2**31) + 1, -(2**31))
# From here on lie only the limits of the float types and other markers, which no arithmetic in float32 survives.
HUGE = np.float64(1e36)


def where_equal(pixels: np.ndarray, marker: float) -> np.ndarray:
    """Where `pixels` hold `marker`, rounded as their type would store it."""
    with np.errstate(over="ignore"):
        return pixels == (pixels.dtype.type(marker) if pixels.dtype.kind == "f" else marker)


def masked(pixels: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """`pixels` as a masked array if any are `missing`. Unlike NaN, a mask leaves whole numbers their type."""
    return np.ma.masked_array(pixels, np.broadcast_to(missing, pixels.shape).copy()) if missing.any() else pixels


def with_markers_masked(pixels: np.ndarray) -> np.ndarray:
    """Mask the huge values, and a usual marker that lies far below all other values."""
    if pixels.dtype.kind not in "if" or not pixels.size:
        return pixels
    values = np.ma.getdata(pixels)
    lowest, highest = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)  # These skip NaN.
    if not (float(lowest) <= max(USUAL_MARKERS) or highest >= HUGE):
        return pixels
    missing = np.ma.getmaskarray(pixels) | ~(np.abs(values) < HUGE)
    marker = float(values[~missing].min(initial=0))
    if marker in USUAL_MARKERS and not (~missing & (marker < values) & (values < marker / 2)).any():
        missing |= values == marker
    return masked(values, missing)
