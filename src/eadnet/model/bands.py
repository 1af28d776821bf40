"""The bands that a model reads, and the scaling of their raw samples to 8-bit pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.errors import ModelError

SAMPLE_DTYPES = ("uint8", "uint16", "float32")
BAND_COUNTS = (1, 3, 4)

_CHUNK_SAMPLE_COUNT = 1 << 17
"""Samples are scaled in row chunks of about this size, whose float32 copy fits in the cache."""


@dataclass(frozen=True)
class Bands:
    """The format of a model's input images. The default is 8-bit RGB.

    Attributes:
        dtype: The type of the training images' samples: "uint8", "uint16" or "float32".
        ranges: For each of 1, 3 or 4 bands, the (low, high) samples that map to 0 and 255.
    """

    dtype: str = "uint8"
    ranges: tuple[tuple[float, float], ...] = ((0, 255),) * 3

    def __post_init__(self) -> None:
        if self.dtype not in SAMPLE_DTYPES:
            raise ModelError(f"The bands' dtype must be in {SAMPLE_DTYPES}, got {self.dtype!r}.")
        if self.count not in BAND_COUNTS:
            raise ModelError(f"The band count must be in {BAND_COUNTS}, got {self.count}.")
        ranges = tuple((float(low), float(high)) for low, high in self.ranges)
        object.__setattr__(self, "ranges", ranges)
        with np.errstate(all="ignore"):
            is_valid = np.isfinite([self.offsets, self.gains]).all() and (self.gains > 0).all()
        if not is_valid:
            raise ModelError(f"Each band's range must be finite, with low < high, got {ranges}.")

    @property
    def count(self) -> int:
        return len(self.ranges)

    @property
    def image_channels(self) -> int:
        """The network's input channels. A single band is repeated to three."""
        return max(3, self.count)

    @property
    def is_identity(self) -> bool:
        """Whether the samples are already the network's pixel values."""
        return self.dtype == "uint8" and all(limits == (0, 255) for limits in self.ranges)

    @property
    def is_rgb(self) -> bool:
        """Whether the samples are ordinary 8-bit RGB."""
        return self.count == 3 and self.is_identity

    @property
    def offsets(self) -> NDArray[np.float32]:
        """Each band's low value, (count,)."""
        return np.array([low for low, _ in self.ranges], np.float32)

    @property
    def gains(self) -> NDArray[np.float32]:
        """Each band's 255 / (high - low), (count,)."""
        spans = np.array([high - low for low, high in self.ranges])
        return np.array(255 / spans, np.float32)


RGB_BANDS = Bands()


def scale_to_pixels(samples: NDArray[Any], bands: Bands) -> NDArray[np.uint8]:
    """Return the network's input for raw samples: clip(round((sample - offset) * gain), 0, 255).

    The arithmetic is float32, ties round to even, and NaN becomes 0. The C runner and the ONNX
    graph compute the same values.

    Args:
        samples: (H, W, bands.count), of any real dtype.
        bands: The model's bands.

    Returns:
        uint8 (H, W, bands.image_channels). It is `samples` itself if nothing needs to change.
    """
    is_scaled = bands.is_identity and samples.dtype == np.uint8
    pixels = samples if is_scaled else _scale_samples(samples, bands)
    return pixels.repeat(3, axis=2) if bands.count == 1 else pixels


def scale_to_samples(pixels: NDArray[np.uint8], bands: Bands) -> NDArray[Any]:
    """Return the raw samples, (H, W, bands.count), that `scale_to_pixels` maps to `pixels`."""
    pixels = pixels[..., : bands.count]
    if bands.is_identity:
        return pixels
    samples = pixels / bands.gains + bands.offsets
    if bands.dtype != "float32":
        samples = np.rint(samples).clip(0, np.iinfo(bands.dtype).max)
    return samples.astype(bands.dtype)


def _scale_samples(samples: NDArray[Any], bands: Bands) -> NDArray[np.uint8]:
    height, width, _ = samples.shape
    # Tiled to a whole row, because NumPy is slow when the innermost axis is short.
    offsets, gains = np.tile(bands.offsets, width), np.tile(bands.gains, width)
    pixels = np.empty((height, width * bands.count), np.uint8)
    row_count = max(1, _CHUNK_SAMPLE_COUNT // pixels.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, height, row_count):
            values = samples[top : top + row_count].astype(np.float32).reshape(-1, len(gains))
            values -= offsets
            values *= gains
            np.fmax(values, 0, out=values)  # Unlike clip, fmax replaces NaN.
            np.minimum(values, 255, out=values)
            pixels[top : top + row_count] = np.rint(values, out=values)
    return pixels.reshape(samples.shape)
