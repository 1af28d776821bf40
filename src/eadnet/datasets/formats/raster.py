"""Painting shapes as values. The time for a shape depends on its size, not on the image's."""

import base64
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from eadnet.datasets.values import BOX, Values
from eadnet.errors import MissingExtraError
from eadnet.media.formats import open_image

Points = NDArray[np.float64]
"""(N, 2) x and y, in pixels."""
RunLengths = NDArray[np.int64]
"""The lengths of alternating runs outside and inside a shape, starting outside."""

MAX_POINT_COUNT = 100_000
MAX_OUTLINE_LENGTH = 2_000_000
"""The limits for one polygon. Rasterizers need memory in proportion to the length, in pixels."""

_MAX_PILLOW_POINT_COUNT = 2000
"""The time that Pillow takes to fill a polygon grows with the square of its point count."""
_ELLIPSE_POINT_COUNT = 256
_AREA_MISMATCH = "run lengths do not add up to the mask's area"


def parse_points(numbers: Any, size_hw: tuple[int, int]) -> Points:
    """Return flat or nested coordinates as points. Raises ValueError beyond the limits."""
    points = np.array(numbers, np.float64).reshape(-1, 2)
    if len(points) > MAX_POINT_COUNT:
        raise ValueError(f"a polygon has {len(points):,} points; the limit is {MAX_POINT_COUNT:,}")
    if not (np.abs(points) <= 10 * max(size_hw) + 100).all():
        raise ValueError("a point is far outside the image")
    length = np.abs(points[1:] - points[:-1]).max(axis=1).sum()
    if length > MAX_OUTLINE_LENGTH:
        raise ValueError(
            f"an outline is {length:,.0f} pixels long; the limit is {MAX_OUTLINE_LENGTH:,}"
        )
    return points


def rotate_points(points: Points, degrees: float, center: Any) -> Points:
    """Rotate clockwise, as seen in the image."""
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotated: Points = (points - center) @ np.array([[cosine, sine], [-sine, cosine]]) + center
    return rotated


def make_rectangle(left: float, top: float, right: float, bottom: float) -> Points:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float64)


def make_ellipse(center: Any, radii: Any, degrees: float) -> Points:
    angles = np.linspace(0, math.tau, _ELLIPSE_POINT_COUNT, endpoint=False)
    points = np.column_stack([np.cos(angles), np.sin(angles)]) * radii + center
    return rotate_points(points, degrees, center)


def decode_png_mask(encoded: str | bytes) -> NDArray[np.bool_]:
    """Return where a PNG (bytes, or base64 text) is opaque, or nonzero if it has no alpha."""
    with open_image(base64.b64decode(encoded) if isinstance(encoded, str) else encoded) as image:
        if image.has_transparency_data:
            return np.asarray(image.convert("RGBA").getchannel("A")) > 0
        return np.asarray(image.convert("L")) > 0


def check_run_lengths(counts: Any, area: int) -> RunLengths:
    run_lengths = np.array(counts, np.int64)
    if run_lengths.sum() != area or not 0 <= run_lengths.min() <= run_lengths.max() <= area:
        raise ValueError(_AREA_MISMATCH)
    return run_lengths


def expand_runs(run_lengths: RunLengths) -> NDArray[np.bool_]:
    is_inside: NDArray[np.bool_] = np.arange(len(run_lengths)) % 2 == 1
    return is_inside.repeat(run_lengths)


def decompress_run_lengths(text: bytes) -> RunLengths:
    """Decode COCO's compressed counts. pycocotools can only expand them to a whole image.

    Each character holds 5 bits of a signed number, lowest first, and a continuation bit. From the
    fourth on, each number is the difference from the run two before it.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes[-1] & 32 or codes.min() < 0 or codes.max() > 63:
        raise ValueError("compressed run lengths are cut short or damaged")
    ends = np.flatnonzero(codes & 32 == 0)
    starts = np.append(0, ends[:-1] + 1)
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(ends - starts + 1))
    digits = codes & 31
    digits[ends] -= 2 * (codes[ends] & 16)
    run_lengths: RunLengths = np.add.reduceat(digits << shifts, starts)
    run_lengths[1::2] = run_lengths[1::2].cumsum()
    run_lengths[2::2] = run_lengths[2::2].cumsum()
    return run_lengths


def rasterize_polygons(polygons: list[Any], size_hw: tuple[int, int]) -> RunLengths:
    """Return the column-major runs of the pixels whose centers lie in any of `polygons`."""
    try:
        from pycocotools import mask
    except ModuleNotFoundError as cause:
        raise MissingExtraError("Polygons need pycocotools: pip install pycocotools.") from cause
    outlines = [parse_points(polygon, size_hw) for polygon in polygons]
    coordinates = [points.ravel().tolist() for points in outlines if len(points) > 2]
    if not coordinates:
        return np.array([size_hw[0] * size_hw[1]])
    return decompress_run_lengths(mask.merge(mask.frPyObjects(coordinates, *size_hw))["counts"])


def draw_outlined_polygon(image: Image.Image, points: Points, value: int) -> None:
    """Paint a polygon whose vertices are pixel indices, including the pixels on its outline."""
    draw = ImageDraw.Draw(image)
    if len(points) <= _MAX_PILLOW_POINT_COUNT:
        draw.polygon(points.ravel().tolist(), value, value)
        return
    vertices = np.trunc(points)
    run_lengths = rasterize_polygons([vertices + 0.5], (image.height, image.width))
    image.paste(value, mask=Image.fromarray(expand_runs(run_lengths).reshape(image.size).T))
    draw.line(np.append(vertices, vertices[0]).tolist(), value)


class Canvas:
    """The values of one image, initially 0. Later shapes cover earlier ones, except boxes."""

    def __init__(self, size_hw: tuple[int, int]) -> None:
        self.size_hw = size_hw
        self._values = np.zeros(size_hw, np.int32, order="F")  # The order of COCO's runs.

    def get_values(self) -> Values:
        return np.ascontiguousarray(self._values)

    def fill_mask(self, mask: NDArray[np.bool_], left: int, top: int, value: int) -> None:
        """Paint the true pixels of `mask`, whose first pixel is at (`left`, `top`)."""
        mask = mask[max(0, -top) :, max(0, -left) :]
        window = self._values[max(0, top) :, max(0, left) :][: mask.shape[0], : mask.shape[1]]
        _paint_mask(window, mask[: window.shape[0], : window.shape[1]], value)

    def fill_runs(self, run_lengths: RunLengths, value: int) -> None:
        """Paint column-major runs that cover the image."""
        inner_runs = run_lengths[: len(run_lengths) // 2 * 2].copy()
        if len(inner_runs):
            start, inner_runs[0] = inner_runs[0], 0
            mask = expand_runs(inner_runs)
            _paint_mask(self._values.ravel("F")[start : start + len(mask)], mask, value)

    def fill_polygon(self, points: Any, value: int) -> None:
        self.fill_runs(rasterize_polygons([points], self.size_hw), value)


def _paint_mask(window: Values, mask: NDArray[np.bool_], value: int) -> None:
    np.copyto(window, value, where=mask & (window == 0) if value == BOX else mask)
