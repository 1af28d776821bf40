"""Arrays of raw samples, (H, W, bands): orientation, alpha, band count and bit depth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.errors import ImageError

Pixels = NDArray[np.uint8]
Samples = NDArray[Any]
"""An image's raw values, (H, W, bands), as uint8, uint16 or float32."""

TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

_MIN_ALPHA_EXTREME_FRACTION = 0.75
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
_MIN_LEVEL_COUNT = 16
_CHUNK_PIXELS = 1 << 18


def apply_orientation(stored: Samples, orientation: int) -> Samples:
    """Return an upright view of `stored`, (H, W, ...), for an EXIF `orientation` from 1 to 8."""
    if orientation in (3, 4, 6, 7):
        stored = stored[::-1]
    if orientation in (2, 3, 7, 8):
        stored = stored[:, ::-1]
    return stored.swapaxes(0, 1) if orientation in TRANSPOSED_ORIENTATIONS else stored


def normalize_dtype(samples: Samples) -> Samples:
    """Return `samples` as native uint8 or uint16 if they have that type, otherwise as float32."""
    if samples.dtype.kind == "u" and samples.itemsize <= 2:
        return samples.astype(samples.dtype.newbyteorder("="), copy=False)
    if samples.dtype.kind not in "uif":
        raise ImageError(f"its samples have type {samples.dtype}, not an integer or float type")
    with np.errstate(over="ignore"):
        return samples.astype(np.float32, copy=False)


def is_true_alpha(band: Samples) -> bool:
    """Return whether an (H, W) band that its file declares as alpha really holds transparency.

    Many tools declare any fourth band as alpha, including near infrared and depth. Transparency
    is constant, or fully opaque or fully transparent on most pixels. Measurements are not.
    """
    is_float = band.dtype.kind == "f"
    opaque = band.max() if is_float else np.iinfo(band.dtype).max
    extreme_count = np.count_nonzero(band == opaque) + np.count_nonzero(band == 0)
    return bool(
        extreme_count >= _MIN_ALPHA_EXTREME_FRACTION * band.size or band.min() == band.max()
    )


def select_bands(samples: Samples, has_alpha: bool, band_count: int | None) -> Samples:
    """Return the 1, 3 or 4 bands of `samples` that hold image data.

    has_alpha: whether the file declares the last band as alpha.
    band_count: the number of bands that the caller needs, or None for all but a true alpha.
    """
    stored_count = samples.shape[2]
    if has_alpha and stored_count != band_count:
        is_dropped = stored_count == 2 or band_count in (1, 3) or is_true_alpha(samples[..., -1])
        samples = samples[..., :-1] if is_dropped else samples
    if samples.shape[2] not in (1, 3, 4):
        raise ImageError(f"it has {stored_count} bands, but eadnet reads 1, 3 or 4 bands")
    return samples if band_count is None else match_band_count(samples, band_count)


def match_band_count(samples: Samples, band_count: int) -> Samples:
    """Return `samples`, (H, W, bands), with `band_count` bands, or raise ImageError.

    Gray converts to and from three equal bands, and three bands are the first three of four.
    """
    actual_count = samples.shape[2]
    if actual_count == band_count:
        return samples
    if (actual_count, band_count) == (1, 3):
        return np.concatenate([samples] * 3, axis=2)
    if (actual_count, band_count) == (4, 3):
        return samples[..., :3]
    if (actual_count, band_count) == (3, 1) and _is_gray(samples):
        return samples[..., :1]
    noun = "band" if actual_count == 1 else "bands"
    raise ImageError(f"it has {actual_count} {noun}, but the model takes {band_count}")


def _is_gray(samples: Samples) -> bool:
    first = samples[..., 0]
    return all(np.array_equal(first, samples[..., index], equal_nan=True) for index in (1, 2))


def reduce_to_8_bits(samples: Samples) -> Pixels:
    """Return `samples`, (H, W, bands), as uint8, at the bit depth that their values show.

    Whole numbers are read as 8, 10, 12, 14 or 16 bits, whichever first holds the maximum, and
    floats within [0, 1] as that range. Other values, and those that would keep fewer than 16
    levels, are stretched from their minimum to their maximum. NaN becomes 0.
    """
    if samples.dtype == np.uint8:
        return samples
    low, scale, rounding = _choose_8_bit_mapping(samples)
    pixels = np.empty(samples.shape, np.uint8)
    row_count = max(1, _CHUNK_PIXELS // samples.shape[1])
    for top in range(0, len(samples), row_count):
        row_chunk = samples[top : top + row_count].astype(np.float64)
        scaled = np.nan_to_num((row_chunk - low) * scale + rounding, copy=False)
        pixels[top : top + row_count] = scaled.clip(0, 255, out=scaled)
    return pixels


def _choose_8_bit_mapping(samples: Samples) -> tuple[float, float, float]:
    """Return (low, scale, rounding) for `floor((value - low) * scale + rounding)`."""
    is_float = samples.dtype.kind == "f"
    finite = samples[np.isfinite(samples)] if is_float else samples
    if not finite.size:
        return 0, 1, 0
    low, high = float(finite.min()), float(finite.max())
    if is_float and 0 <= low <= high <= 1:
        scale, rounding = 255.0, 0.5
    elif 0 <= low <= high < 2**16 and not (is_float and (finite % 1).any()):
        bit_depth = next(depth for depth in _SENSOR_BIT_DEPTHS if high < 2**depth)
        scale, rounding = 2.0 ** (8 - bit_depth), 0
    else:
        scale, rounding = 0, 0
    if scale != 1 and high - low > 0 and (high - low) * scale < _MIN_LEVEL_COUNT:
        return low, 255 / (high - low), 0.5
    return 0, scale or 1, rounding
