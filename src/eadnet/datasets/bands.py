"""The bands of a data set's images: their count, their dtype and a robust range for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.media.samples import Samples
from eadnet.model.bands import RGB_BANDS, Bands

_MAX_MEASURED_PIXELS = 1 << 16
_PIXEL_QUANTILE = 0.001
_IMAGE_QUANTILE = 0.02
_MARGIN = 0.05
"""The range is widened by this fraction on each side, so that clipped outliers stay distinct."""
_MIN_FILL_GAP = 8
"""An extreme value this many times the other values' spread away from them is a fill value."""


class BandSummary(NamedTuple):
    """The sample format of one image."""

    dtype: str
    band_count: int
    limits: tuple[tuple[float, float], ...] = ()
    """The (low, high) quantiles of each band, NaN if none is finite. Empty for uint8."""


RGB_SUMMARY = BandSummary("uint8", 3)


def summarize_bands(samples: Samples) -> BandSummary:
    """Summarize (H, W, bands) samples. 8-bit gray counts as RGB."""
    if samples.dtype == np.uint8:
        return BandSummary("uint8", 4) if samples.shape[2] == 4 else RGB_SUMMARY
    step = 1 + int((samples[..., 0].size / _MAX_MEASURED_PIXELS) ** 0.5)
    bands = np.moveaxis(samples[::step, ::step], 2, 0)
    return BandSummary(samples.dtype.name, len(bands), tuple(map(_measure_band, bands)))


def _measure_band(band: Samples) -> tuple[float, float]:
    values = np.sort(band[np.isfinite(band)]).astype(np.float64)
    if not len(values):
        return np.nan, np.nan
    values = _remove_fill_values(values)
    outlier_count = int(_PIXEL_QUANTILE * len(values))
    return float(values[outlier_count]), float(values[-1 - outlier_count])


def _remove_fill_values(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drop the 0 or -9999 that a sensor writes where it measured nothing. `values` is sorted."""
    start, stop = values.searchsorted(values[0], "right"), values.searchsorted(values[-1])
    if start >= stop or values[start] == values[stop - 1]:
        return values
    low, high = values[start], values[stop - 1]
    min_gap = _MIN_FILL_GAP * (high - low)
    return values[
        start if low - values[0] > min_gap else 0 : stop if values[-1] - high > min_gap else None
    ]


def get_majority_format(summaries: Mapping[BandSummary, int]) -> tuple[str, int]:
    """Return the most frequent (dtype, band count), given the number of images of each summary."""
    counts: Counter[tuple[str, int]] = Counter()
    for summary, image_count in summaries.items():
        counts[summary.dtype, summary.band_count] += image_count
    return counts.most_common(1)[0][0] if counts else ("uint8", 3)


def combine_bands(summaries: Mapping[BandSummary, int]) -> Bands:
    """Return the bands of a model for images with `summaries`. 8-bit samples keep their range."""
    dtype, count = get_majority_format(summaries)
    if dtype == "uint8":
        return RGB_BANDS if count == 3 else Bands(dtype, ((0, 255),) * count)
    limits = [
        s.limits for s in Counter(summaries).elements() if (s.dtype, s.band_count) == (dtype, count)
    ]
    return Bands(dtype, tuple(_combine_limits(band) for band in zip(*limits, strict=True)))


def _combine_limits(limits: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Return a range that covers the `limits` of all but the most extreme images."""
    finite = [pair for pair in limits if np.isfinite(pair).all()] or [(0, 1)]
    lows, highs = np.sort(finite, axis=0).T
    outlier_count = int(_IMAGE_QUANTILE * len(finite))
    low, high = float(lows[outlier_count]), float(highs[-1 - outlier_count])
    margin = _MARGIN * ((high - low) or max(1, abs(high)))
    return low - margin, high + margin
