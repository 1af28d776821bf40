"""Converts a label image to layered polygons with few vertices."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from eadnet.datasets.dataset import IGNORE, Labels

MIN_AGREEMENT = 0.985
"""The fraction of pixels that the simplified polygons must reproduce."""
_MAX_TOLERANCE = 0.002
"""The coarsest simplification moves an outline by this fraction of the image's diagonal."""
_MIN_TOLERANCE_PIXELS = 0.5
_MIN_AREA_PER_SQUARED_TOLERANCE = 16

Outline = NDArray[np.int32]
"""A closed polygon's (x, y) vertices, (N, 2)."""


class Polygon(NamedTuple):
    class_index: int
    outline: Outline
    holes: list[Outline]
    area: float
    """The area inside `outline`, including the holes."""


def trace_polygons(labels: Labels, background: int | None, *, on_edges: bool) -> list[Polygon]:
    """Return polygons that reproduce `labels` when their outlines are filled in order.

    Larger polygons come first, so what lies in a hole is drawn over the polygon around it.

    Args:
        labels: Class indices, uint8 (H, W).
        background: A class that needs a polygon only where it fills a hole, or None.
        on_edges: Whether vertices are continuous coordinates on the pixels' edges. If not, they
            are the indices of the border pixels, which a reader fills too.
    """
    tolerance = _MAX_TOLERANCE * float(np.hypot(*labels.shape))
    while True:
        polygons, canvas = _paint_polygons(labels, background, tolerance, on_edges=False)
        if (canvas == labels).mean() >= MIN_AGREEMENT or tolerance < _MIN_TOLERANCE_PIXELS:
            break
        tolerance *= 0.6
    return _paint_polygons(labels, background, tolerance, on_edges)[0] if on_edges else polygons


def join_holes(polygon: Polygon) -> Outline:
    """Return one outline in which a zero-width cut leads from the border to each hole."""
    outline = polygon.outline
    for hole in polygon.holes:
        index = int(np.square(outline - hole[0]).sum(1).argmin())
        outline = np.concatenate([outline[: index + 1], hole, hole[:1], outline[index:]])
    return outline


def _paint_polygons(
    labels: Labels, background: int | None, tolerance: float, on_edges: bool
) -> tuple[list[Polygon], Labels]:
    """Return the polygons in drawing order, and the label image that they give."""
    candidates = [
        polygon
        for class_index in np.flatnonzero(np.bincount(labels.ravel())).tolist()
        for polygon in _trace_class(labels, class_index, tolerance, on_edges)
    ]
    canvas = np.full(labels.shape, IGNORE if background is None else background, np.uint8)
    polygons = []
    for polygon in sorted(candidates, key=lambda each: -each.area):
        x, y = np.minimum(polygon.outline, (labels.shape[1] - 1, labels.shape[0] - 1)).T
        if polygon.class_index != background or (canvas[y, x] != background).all():
            cv2.fillPoly(canvas, [polygon.outline], (polygon.class_index,))
            polygons.append(polygon)
    return polygons, canvas


def _trace_class(
    labels: Labels, class_index: int, tolerance: float, on_edges: bool
) -> Iterator[Polygon]:
    mask = (labels == class_index).view(np.uint8)
    if on_edges:  # Mark each pixel corner that touches the class.
        mask = np.asarray(cv2.dilate(np.pad(mask, (0, 1)), np.ones((2, 2), np.uint8)), np.uint8)
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    min_area = _MIN_AREA_PER_SQUARED_TOLERANCE * tolerance**2
    polygons: dict[int, Polygon] = {}
    for index, (contour, parent) in enumerate(zip(contours, hierarchy[0, :, 3], strict=True)):
        area = cv2.contourArea(contour)
        if area + cv2.arcLength(contour, closed=True) / 2 < min_area:
            continue
        outline = _simplify_contour(contour, tolerance)
        if parent < 0:
            polygons[index] = Polygon(class_index, outline, [], area)
        elif parent in polygons:
            polygons[parent].holes.append(outline)
    yield from polygons.values()


def _simplify_contour(contour: cv2.typing.MatLike, tolerance: float) -> Outline:
    """Return at least three vertices. A region that is thinner than `tolerance` keeps its own."""
    outline = cv2.approxPolyDP(contour, tolerance, closed=True)
    if len(outline) < 3:
        outline = contour
    return np.resize(outline, (max(3, len(outline)), 2)).astype(np.int32)
