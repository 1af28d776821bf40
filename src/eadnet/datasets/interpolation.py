"""Detecting id masks that were resized with a smoothing filter.

Smoothing invents no unknown value when the ids are consecutive. It shows only as hairlines: where
ids 0 and 3 meet, a pixel of 1 or 2 lies between them.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.values import Values

_MAX_HAIRLINE_WIDTH = 2
_MIN_RAMP_COUNT = 12
_MIN_RAMP_FRACTION = 0.2
_MIN_OUTLINE_FRACTION = 0.9
_SOLID_SIDE = 6


class Hairline(NamedTuple):
    value: int
    edge_count: int
    """How often the value lies between a lower and a higher one in a row."""


def find_hairline(
    values: Values, run_values: Values, run_lengths: NDArray[np.intp]
) -> Hairline | None:
    """Return the most frequent interpolated id if the (H, W) mask `values` looks smoothed.

    `run_values` and `run_lengths` are its run-length encoding.
    """
    is_region = run_lengths > _MAX_HAIRLINE_WIDTH
    regions = is_region.nonzero()[0]
    if len(is_region) - len(regions) < _MIN_RAMP_COUNT:
        return None
    ids = run_values.astype(np.int64)
    left, right = regions[:-1], regions[1:]
    steps = ids[right] - ids[left]
    run_ends = run_lengths.cumsum()
    is_in_one_row = (run_ends[left] - 1) // values.shape[1] == run_ends[right - 1] // values.shape[
        1
    ]
    is_edge = is_in_one_row & (np.abs(steps) > 1)
    variation = np.append(0, np.abs(np.diff(ids)).cumsum())
    is_monotonic = variation[right] - variation[left] == np.abs(steps)
    is_ramp = is_edge & is_monotonic & (right - left > 1)
    # A wide band between a lower and a higher id, as in nested classes, is evidence against.
    band_count = np.count_nonzero(
        (steps[:-1] * steps[1:] > 0) & is_in_one_row[:-1] & is_in_one_row[1:]
    )
    ramp_count = np.count_nonzero(is_ramp)
    if ramp_count < max(_MIN_RAMP_COUNT, _MIN_RAMP_FRACTION * (is_edge.sum() + band_count)):
        return None
    hairline = Hairline(*Counter(ids[left[is_ramp] + 1].tolist()).most_common(1)[0])
    spans_value = (ids[left] - hairline.value) * (ids[right] - hairline.value) < 0
    is_outline = hairline.edge_count >= _MIN_OUTLINE_FRACTION * np.sum(is_edge & spans_value)
    is_outline &= (right - left)[is_ramp].mean() < 2.5
    return None if is_outline and not _has_solid_area(values == hairline.value) else hairline


def _has_solid_area(mask: NDArray[np.bool_]) -> bool:
    """A class that is drawn as the outline of another one fills no area of its own."""
    for _ in range(_SOLID_SIDE - 1):
        mask = mask[1:, 1:] & mask[:-1, 1:] & mask[1:, :-1] & mask[:-1, :-1]
    return bool(mask.any())
