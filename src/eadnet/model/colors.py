"""Display colors for classes."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import ArrayLike, NDArray

Color = tuple[int, int, int]
"""Red, green and blue, each in [0, 255]."""

_FIRST_COLOR = 15, 135, 255
"""Blue, because class 0 is often the background and covers most of the image."""
_CHANNEL_LEVELS = range(15, 256, 40)
_RGB_TO_OPPONENT = np.array([[0.3, 0.6, 0.1], [0.6, -0.45, -0.15], [0.2, 0.25, -0.45]])
"""Rows give luminance, red-green and yellow-blue, scaled to approximate perceived distance."""


def find_background(classes: Sequence[str]) -> int | None:
    """Return the index of the class that overlays leave clear, or None if there is none.

    Its name is "background", in any letter case. LabelMe's is "_background_".
    """
    names = [name.strip("_ ").casefold() for name in classes]
    return names.index("background") if "background" in names else None


def make_distinct_colors(count: int) -> tuple[Color, ...]:
    """Return `count` colors, at most 343, by farthest-point sampling from black and white."""
    candidates = np.array(list(product(_CHANNEL_LEVELS, repeat=3)))

    def measure_distances(color: ArrayLike) -> NDArray[np.float64]:
        return np.array(np.linalg.norm((candidates - color) @ _RGB_TO_OPPONENT.T, axis=1))

    min_distances = np.minimum(measure_distances(0), measure_distances(256))
    colors = [_FIRST_COLOR]
    while len(colors) < count:
        min_distances = np.minimum(min_distances, measure_distances(colors[-1]))
        red, green, blue = candidates[min_distances.argmax()].tolist()
        colors.append((red, green, blue))
    return tuple(colors[:count])
