"""Blending label colors into an image with NumPy, for installs without the compiled engine."""

import numpy as np
from numpy.typing import ArrayLike

from eadnet.media.samples import Pixels

_CHUNK_PIXELS = 1 << 15
"""Few enough pixels for their 16-bit sums to stay in the cache."""


def blend(
    image: Pixels, labels: Pixels, colors: ArrayLike, opacity: float, clear_label: int | None = None
) -> Pixels:
    """Return `image * (1 - opacity) + colors[labels] * opacity` as a new uint8 array.

    image: uint8 (H, W, 3) with `colors` of shape (classes, 3), or one (H, W) plane with `colors`
        of shape (classes,).
    labels: uint8 (H, W) class indices.
    opacity: from 0 to 1.
    clear_label: a label whose pixels are left unchanged.
    """
    weight = round(opacity * 256)
    weighted_colors = np.array(colors, np.uint16) * weight + 128
    blended = np.empty(image.shape, np.uint8)
    row_count = max(1, _CHUNK_PIXELS // image.shape[1])
    for top in range(0, len(image), row_count):
        rows = slice(top, top + row_count)
        row_chunk = image[rows].astype(np.uint16)
        row_chunk *= 256 - weight
        row_chunk += weighted_colors.take(labels[rows], axis=0)
        row_chunk >>= 8
        blended[rows] = row_chunk
    if clear_label is not None:
        is_clear = labels == clear_label
        blended[is_clear] = image[is_clear]
    return blended
