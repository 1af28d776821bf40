"""Converts images to the raw samples that a model reads."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from eadnet.errors import ImageError
from eadnet.media.formats import check_pixel_count
from eadnet.media.images import ImageSource, load_bands
from eadnet.media.sample import load_sample
from eadnet.media.samples import (
    Pixels,
    Samples,
    match_band_count,
    normalize_dtype,
    reduce_to_8_bits,
)
from eadnet.model.bands import BAND_COUNTS, Bands, scale_to_samples

_MAX_COPIED_PIXELS = 1 << 22
_SNAPSHOT_ROW_STEP = 32


@dataclass(frozen=True, eq=False)
class RetainedSamples:
    """The samples that a result keeps for its overlay.

    Attributes:
        samples: (H, W, bands). It is the caller's array only if `snapshot` is set.
        snapshot: A copy of some of the rows, which shows whether the caller has reused the array.
    """

    samples: Samples
    snapshot: bytes | None = None

    def read(self) -> Samples:
        """Return `samples`, or raise ImageError if they have changed."""
        if self.snapshot is not None and self.snapshot != _take_snapshot(self.samples):
            raise ImageError(
                "The image array has changed since it was segmented, and was not copied because "
                "it is large or read-only. Call overlay() before reusing it, or segment a copy."
            )
        return self.samples


def load_samples(image: ImageSource, bands: Bands) -> Samples:
    """Return `image` as (H, W, bands.count) of `bands.dtype`. It may be a view of an array."""
    if isinstance(image, np.ndarray):
        samples = _check_array(np.asarray(image))
    else:
        samples = load_bands(image, bands.count)
    try:
        return _convert_samples(normalize_dtype(samples), bands)
    except ImageError as error:
        raise ImageError(f"The image cannot be used: {error}.") from None


def retain_samples(
    samples: Samples, image: ImageSource, working_hw: tuple[int, int]
) -> RetainedSamples:
    """Protect `samples`, which came from `image`, against the caller's reuse of its array.

    They are copied, unless the array is read-only, or so much larger than the working size that
    the copy would take a large part of the call's time.
    """
    if not (isinstance(image, np.ndarray) and np.may_share_memory(samples, image)):
        return RetainedSamples(samples)
    pixel_count = math.prod(samples.shape[:2])
    is_costly = pixel_count > _MAX_COPIED_PIXELS > 2 * math.prod(working_hw)
    if is_costly or not image.flags.writeable:
        return RetainedSamples(samples, _take_snapshot(samples))
    # Copying whole pixels is several times faster than copying 3 of their 4 bands.
    stored_shape = *samples.shape[:2], np.atleast_3d(image).shape[2]
    stored = np.lib.stride_tricks.as_strided(samples, stored_shape, writeable=False)
    copy = _copy_samples(stored)[..., : samples.shape[2]]
    return RetainedSamples(np.broadcast_to(copy, samples.shape))


def load_sample_for(bands: Bands, size_hw: tuple[int, int]) -> Samples:
    """Return the bundled sample at `size_hw`, as raw samples within the ranges of `bands`."""
    rgb = load_sample(size_hw)
    return scale_to_samples(rgb[..., [0, 1, 2, 1]] if bands.count == 4 else rgb, bands)


def resize_pixels(pixels: Pixels, size_hw: tuple[int, int]) -> Pixels:
    """Resize (H, W, 3 or 4) `pixels` with the engine's antialiased bilinear filter."""
    # In the mode RGBA, Pillow would weight the other bands by the fourth.
    mode = "RGB" if pixels.shape[2] == 3 else "CMYK"
    image = Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
    return np.asarray(image.resize(size_hw[::-1], Image.Resampling.BILINEAR))


def _check_array(image: Samples) -> Samples:
    """Return `image` as (H, W, bands)."""
    samples = image[..., None] if image.ndim == 2 else image
    if samples.ndim != 3 or samples.shape[2] not in BAND_COUNTS:
        raise ImageError(
            f"An image array must be (H, W), or (H, W, bands) with 1, 3 or 4 bands, not "
            f"{image.shape}. Pass an encoded image as bytes."
        )
    check_pixel_count(*samples.shape[:2])
    return samples


def _take_snapshot(samples: Samples) -> bytes:
    return _copy_samples(samples[::_SNAPSHOT_ROW_STEP]).tobytes()


def _copy_samples(samples: Samples) -> Samples:
    """Return a read-only copy whose pixels are contiguous, which back ends need not copy again."""
    if samples.strides[2] < 0:  # The engine reads rgb[..., ::-1] as it is.
        return _copy_samples(samples[..., ::-1])[..., ::-1]
    if samples[0].flags.c_contiguous:
        copy = samples.copy()
    else:  # NumPy copies strided pixels several times faster band by band.
        copy = np.stack([samples[..., band] for band in range(samples.shape[2])], axis=2)
    copy.flags.writeable = False
    return copy


def _convert_samples(samples: Samples, bands: Bands) -> Samples:
    if samples.shape[2] == 1 and bands.count == 3:  # Gray is repeated without a copy.
        return np.broadcast_to(_convert_dtype(samples, bands), (*samples.shape[:2], 3))
    return _convert_dtype(match_band_count(samples, bands.count), bands)


def _convert_dtype(samples: Samples, bands: Bands) -> Samples:
    if samples.dtype == bands.dtype:
        return samples
    if bands.dtype == "uint8":
        return reduce_to_8_bits(samples)
    low = min(low for low, _ in bands.ranges)
    high = max(high for _, high in bands.ranges)
    if not _has_same_unit(samples, bands.dtype, low, high):
        raise ImageError(
            f"it has {samples.dtype} samples, but the model takes the sensor's raw {bands.dtype} "
            f"samples, from about {low:g} to {high:g}"
        )
    if bands.dtype == "uint16":
        samples = np.nan_to_num(samples).clip(0, np.iinfo(np.uint16).max)
    return samples.astype(bands.dtype)


def _has_same_unit(samples: Samples, dtype: str, low: float, high: float) -> bool:
    """Return whether `samples` can be measurements in [low, high] that were stored as another type.

    One sensor's files can be uint16 and float32, because signed types and nodata become float32.
    An 8-bit image is a rendering of the measurements, whose unit is unknown.
    """
    if samples.dtype == np.uint8:
        return False
    finite = samples[np.isfinite(samples)]
    if dtype == "uint16" and (finite % 1).any():
        return False
    return not finite.size or bool(
        ((low <= finite) & (finite <= high)).any() and np.median(finite) <= 2 * high - low
    )
