"""The values in label files, before they are mapped to classes: one integer for each pixel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from eadnet.media.run_length import run_length_encode
from eadnet.model.colors import Color

Values = NDArray[Any]
"""(H, W) integers: ids as they are stored, or colors as `pack_color` encodes them."""

COLOR_FLAG = 1 << 24
"""The bit that is set in every packed color, and in no id."""
BLACK = COLOR_FLAG

BOX = -1
"""Painted inside a bounding box that has no outline: which pixels are the object is unknown."""
TRANSPARENT, NODATA, SET_BIT = range(-COLOR_FLAG - 3, -COLOR_FLAG)
"""Pixels with alpha 0, with a TIFF's nodata value or NaN, and with a 1 in a 1-bit mask."""
NAMED_VALUES = {"transparent": TRANSPARENT, "nodata": NODATA}

Palette = tuple[int, ...]
"""The packed color, or TRANSPARENT, of each index."""

_VALUE_NAMES = {SET_BIT: "1 (1-bit)"} | {value: name for name, value in NAMED_VALUES.items()}


def pack_color(color: Color) -> int:
    return COLOR_FLAG | color[0] << 16 | color[1] << 8 | color[2]


def unpack_color(value: int) -> Color:
    return value >> 16 & 255, value >> 8 & 255, value & 255


def convert_gray_to_id(value: int) -> int:
    """Return the level of a packed gray color, and any other value unchanged."""
    is_gray = value >= COLOR_FLAG and len(set(unpack_color(value))) == 1
    return value & 255 if is_gray else value


def format_value(value: int) -> str:
    """Return `value` as a rule in classes.txt spells it."""
    return (
        _VALUE_NAMES.get(value, str(value)) if value < COLOR_FLAG else f"#{value - COLOR_FLAG:06x}"
    )


def count_values(values: Values) -> dict[int, int]:
    """Return the pixel count of each value that occurs, in ascending order of value."""
    return count_runs(*run_length_encode(values))


def count_runs(run_values: Values, run_lengths: NDArray[np.intp]) -> dict[int, int]:
    """Return `count_values` for values that are already run-length encoded."""
    if run_values.dtype == np.uint8:
        counts = np.bincount(run_values, run_lengths)
        distinct = counts.nonzero()[0]
        counts = counts[distinct]
    else:
        distinct, indices = np.unique(run_values, return_inverse=True)
        counts = np.bincount(indices, run_lengths)
    return dict(zip(distinct.tolist(), counts.astype(np.int64).tolist(), strict=True))


def count_solid_and_thin(values: Values) -> tuple[dict[int, int], dict[int, int]]:
    """Return the pixel counts of values that fill areas, and of those that form lines or dots."""
    corner = values[1:, 1:]
    is_interior = (corner == values[:-1, 1:]) & (corner == values[1:, :-1])
    is_interior &= corner == values[:-1, :-1]
    interior_counts = count_values(corner[is_interior])
    solid: dict[int, int] = {}
    thin: dict[int, int] = {}
    for value, count in count_values(values).items():
        (thin if 4 * interior_counts.get(value, 0) < count else solid)[value] = count
    return solid, thin


def describe_blur(values: Values) -> str:
    """Describe the most frequent value that looks like a product of compression or smoothing."""
    solid, thin = count_solid_and_thin(values)
    value, pixel_count = max((thin or solid).items(), key=lambda pair: pair[1])
    value_count = len(solid) + len(thin)
    return f"{pixel_count:,} pixels have value {format_value(value)}, one of {value_count:,} values"


def get_stray_pixel_limit(area: int) -> int:
    """Return how many pixels of a mask may have a value of no class and still be ignored."""
    return min(256, max(min(16, area // 100), area // 2000))
