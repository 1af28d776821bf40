"""Meshes and geometric primitives. Lengths are in meters: x is right, y is up, z is forward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

CLASSES: tuple[str, ...] = ("sky", "building", "pole", "road", "sidewalk", "tree", "sign", "fence")
CLASSES += ("car", "pedestrian", "bicyclist")
"""CamVid's eleven classes, in its order."""

Array = NDArray[Any]
Material = Callable[[Array, Array], Array]
"""A function from (N, 3) points and their (N, 3) normals to (N, 3) linear RGB albedo."""


@dataclass(frozen=True, eq=False)
class Mesh:
    """Quadrilateral `faces`, (N, 4, 3), that share one class name and one material."""

    faces: Array
    label: str
    material: Material
    reflectivity: float = 0.0


def normalize(vectors: Array) -> Array:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))


def compute_normals(faces: Array) -> Array:
    """Return each face's normal, on the side from which its corners run counterclockwise."""
    return np.cross(faces[:, 2] - faces[:, 0], faces[:, 3] - faces[:, 1])


def make_grid_faces(grid: Array) -> Array:
    """Return the (N, 4, 3) faces between the points of a (..., rows, columns, 3) grid."""
    top, bottom = grid[..., :-1, :, :], grid[..., 1:, :, :]
    corners = top[..., :-1, :], top[..., 1:, :], bottom[..., 1:, :], bottom[..., :-1, :]
    return np.stack(corners, axis=-2).reshape(-1, 4, 3)


def make_box(corner: ArrayLike, opposite: ArrayLike) -> Array:
    """Return the faces of the axis-aligned box between two corners."""
    low, high = np.minimum(corner, opposite), np.maximum(corner, opposite)
    sides = [0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]
    return np.where(np.array(sides)[..., None] & [4, 2, 1], high, low)


def make_ellipsoid(
    center: ArrayLike, radii: ArrayLike, segment_count: int, norm_order: float = 2
) -> Array:
    """Return the faces of an ellipsoid. A `norm_order` above 2 gives a rounded box."""
    tilt, turn = np.meshgrid(
        np.linspace(0, np.pi, segment_count + 1), np.linspace(0, 2 * np.pi, 2 * segment_count)
    )
    ball = np.stack([np.sin(tilt) * np.cos(turn), np.cos(tilt), np.sin(tilt) * np.sin(turn)], -1)
    ball /= np.linalg.norm(ball, norm_order, axis=-1, keepdims=True)
    return make_grid_faces((ball * np.asarray(radii) + np.asarray(center)).swapaxes(0, 1))


def make_cylinders(starts: ArrayLike, ends: ArrayLike, radius: ArrayLike, sides: int = 8) -> Array:
    """Return the faces of cylinders from `starts` to `ends`, with one `radius` or one per end."""
    tips = np.stack(np.broadcast_arrays(np.atleast_2d(starts), np.atleast_2d(ends)), axis=1)
    along = normalize(tips[:, 1:] - tips[:, :1])
    across = normalize(np.cross(along, [0.8, 0.01, 0.6]))
    turn = np.linspace(0, 2 * np.pi, sides + 1)[:, None]
    ring = across * np.cos(turn) + np.cross(along, across) * np.sin(turn)
    return make_grid_faces(tips[:, :, None] + ring[:, None] * np.reshape(radius, (-1, 1, 1)))
