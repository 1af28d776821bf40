"""The 8-connected regions of a label image."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Contour = NDArray[np.int32]
"""A closed polygon, (N, 2), whose vertices are the (x, y) indices of border pixels."""

Indices = NDArray[np.intp]


class Segmentation(Protocol):
    """The parts of a `Result` that regions read."""

    labels: NDArray[np.uint8]
    classes: tuple[str, ...]

    @property
    def confidence(self) -> NDArray[np.float32]: ...


@dataclass(frozen=True, eq=False)
class Region:
    """An 8-connected set of pixels of one class. Coordinates index `Result.labels`.

    Attributes:
        name: The class's name.
        area: The pixel count.
        box_xywh: The bounding box's left column, top row, width and height.
        center_xy: The mean of the pixels' coordinates. A curved region may not contain it.
    """

    name: str
    area: int
    box_xywh: tuple[int, int, int, int]
    center_xy: tuple[float, float]
    _components: _Components = field(repr=False)
    _index: int = field(repr=False)

    @cached_property
    def contours(self) -> list[Contour]:
        """The outer border and then each hole's border, as int32 (N, 2) arrays of (x, y)."""
        return [
            _remove_collinear_points(border) for border in self._components.borders[self._index]
        ]

    @property
    def confidence(self) -> float:
        """The mean of `Result.confidence` over the region, in [0, 1]."""
        return float(self._components.confidence_sums[self._index] / self.area)


def find_regions(
    segmentation: Segmentation, class_indices: Iterable[int], min_area: float
) -> list[Region]:
    """Return the regions of `class_indices` with at least `min_area` pixels, largest first."""
    components = _Components(segmentation, class_indices)
    areas, boxes_xywh, centers_xy = components.measure()
    order = np.argsort(-areas, kind="stable")
    order = order[areas[order] >= min_area]
    columns = (order, areas[order], boxes_xywh[order], centers_xy[order])
    return [
        Region(components.names[index], area, tuple(box), tuple(center), components, index)
        for index, area, box, center in zip(*(column.tolist() for column in columns), strict=True)
    ]


def encode_region(region: Region) -> dict[str, Any]:
    """Return `region` as the JSON object that `eadnet predict --regions` prints."""
    return {
        "name": region.name,
        "area": region.area,
        "box_xywh": list(region.box_xywh),
        "center_xy": [round(value, 2) for value in region.center_xy],
        "confidence": round(region.confidence, 4),
        "contours": [contour.tolist() for contour in region.contours],
    }


class _Components:
    """Assigns each horizontal run of equal labels to its connected component.

    OpenCV traces each component's borders, and both ends of a run lie on one of them. That is
    many times faster than `cv2.connectedComponentsWithStats` on each class.
    """

    def __init__(self, segmentation: Segmentation, class_indices: Iterable[int]) -> None:
        self._segmentation = segmentation
        labels = segmentation.labels
        self._width = labels.shape[1]
        self._run_starts = _find_run_starts(labels)
        self.names: list[str] = []
        self.borders: list[list[Contour]] = []
        run_labels = labels.ravel()[self._run_starts]
        for class_index in class_indices:
            rows = self._run_starts[run_labels == class_index] // self._width
            if rows.size:
                borders = _trace_borders(
                    labels[rows[0] : rows[-1] + 1] == class_index, int(rows[0])
                )
                self.borders += borders
                self.names += [segmentation.classes[class_index]] * len(borders)
        self._runs, self._run_components = self._assign_runs()

    def measure(self) -> tuple[Indices, Indices, NDArray[np.float64]]:
        """Return the components' areas (N,), boxes (N, 4) and centers (N, 2)."""
        lengths = np.diff(self._run_starts, append=self._segmentation.labels.size)[self._runs]
        rows, lefts = np.divmod(self._run_starts[self._runs], self._width)
        areas = self._sum_runs(lengths)
        center_x = self._sum_runs(lengths * (lefts + (lengths - 1) / 2)) / areas
        center_y = self._sum_runs(lengths * rows) / areas
        left, top = -self._max_runs(-lefts), -self._max_runs(-rows)
        right, bottom = self._max_runs(lefts + lengths), self._max_runs(rows + 1)
        boxes_xywh = np.stack([left, top, right - left, bottom - top], axis=1)
        return areas.astype(np.intp), boxes_xywh, np.stack([center_x, center_y], axis=1)

    @cached_property
    def confidence_sums(self) -> NDArray[np.float64]:
        run_sums = np.add.reduceat(self._segmentation.confidence.ravel(), self._run_starts)
        return self._sum_runs(run_sums[self._runs])

    def _assign_runs(self) -> tuple[Indices, Indices]:
        """Return the indices of the runs that belong to a component, and of their components."""
        borders = [border for component in self.borders for border in component]
        x, y = np.concatenate([np.empty((0, 2), np.intp), *borders]).T
        point_counts = np.array([sum(map(len, component)) for component in self.borders], np.intp)
        point_runs = np.searchsorted(self._run_starts, y * self._width + x, side="right") - 1
        run_components = np.full(len(self._run_starts), -1)
        run_components[point_runs] = np.arange(len(self.borders)).repeat(point_counts)
        runs = np.flatnonzero(run_components >= 0)
        return runs, run_components[runs]

    def _sum_runs(self, run_values: NDArray[Any]) -> NDArray[np.float64]:
        return np.bincount(self._run_components, run_values, len(self.borders)).astype(np.float64)

    def _max_runs(self, run_values: Indices) -> Indices:
        maxima = np.full(len(self.borders), np.iinfo(np.intp).min)
        np.maximum.at(maxima, self._run_components, run_values)
        return maxima


def _find_run_starts(labels: NDArray[np.uint8]) -> Indices:
    """Return the flat index of the first pixel of each horizontal run of equal labels."""
    is_start = np.empty(labels.shape, np.bool_)
    is_start[:, 0] = True
    np.not_equal(labels[:, 1:], labels[:, :-1], out=is_start[:, 1:])
    return np.flatnonzero(is_start)


def _trace_borders(mask: NDArray[np.bool_], top: int) -> list[list[Contour]]:
    """Return each component's outer border and hole borders. `mask` starts at the row `top`."""
    import cv2

    borders, hierarchy = cv2.findContours(
        mask.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE, offset=(0, top)
    )
    parents: Sequence[int] = hierarchy.reshape(-1, 4)[:, 3].tolist()
    components: dict[int, list[Any]] = {}
    for index, (border, parent) in enumerate(zip(borders, parents, strict=True)):
        # OpenCV lists an outer border before its holes.
        components.setdefault(index if parent < 0 else parent, []).append(border.reshape(-1, 2))
    return list(components.values())


def _remove_collinear_points(border: Contour) -> Contour:
    steps = np.diff(np.concatenate([border[-1:], border, border[:1]]), axis=0)
    is_corner = (steps[1:] != steps[:-1]).any(axis=1)
    return border[is_corner] if is_corner.any() else border
