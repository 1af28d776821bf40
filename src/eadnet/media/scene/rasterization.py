"""A depth-buffer rasterizer for quadrilateral faces."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from eadnet.media.scene.geometry import Array, compute_normals


def rasterize(meshes: Sequence[Array], size_hw: tuple[int, int]) -> tuple[Array, Array]:
    """Return the nearest face's index (or -1) and inverse depth (or 0) at each pixel, as (H, W).

    Each mesh is (N, 4, 3) corners as (column, row, inverse depth), where the last is positive and
    linear across a face. Faces are numbered across all `meshes`. Back faces are culled.
    """
    face_indices, inverse_depth = np.full(size_hw, -1, np.int32), np.zeros(size_hw)
    face_offset = 0
    for faces in meshes:
        left, top = np.maximum(faces.min((0, 1))[:2], 0).astype(int)
        right, bottom = np.minimum(faces.max((0, 1))[:2] + 1, size_hw[::-1]).astype(int)
        if left < right and top < bottom:
            indices, mesh_inverse_depth = _rasterize_mesh(
                faces - (left, top, 0), (bottom - top, right - left)
            )
            window = np.s_[top:bottom, left:right]
            is_nearer = (indices >= 0) & (mesh_inverse_depth > inverse_depth[window])
            face_indices[window][is_nearer] = face_offset + indices[is_nearer]
            inverse_depth[window][is_nearer] = mesh_inverse_depth[is_nearer]
        face_offset += len(faces)
    return face_indices, inverse_depth


def _rasterize_mesh(faces: Array, size_hw: tuple[int, int]) -> tuple[Array, Array]:
    """Rasterize one mesh, drawing its faces from back to front."""
    planes, centers = compute_normals(faces), faces.mean(1)
    front_faces = np.flatnonzero(planes[:, 2] > 0)
    order = front_faces[centers[front_faces, 2].argsort()]
    canvas = Image.new("I", size_hw[::-1], -1)
    draw = ImageDraw.Draw(canvas)
    outlines = faces[order, :, :2].reshape(-1, 8).tolist()
    for face_index, outline in zip(order.tolist(), outlines, strict=True):
        draw.polygon(outline, face_index)
    indices = np.asarray(canvas)
    slopes = -planes[:, :2] / np.maximum(planes[:, 2:], 1e-12)
    at_origin = centers[:, 2] - (slopes * (centers[:, :2] - 0.5)).sum(1)
    rows, columns = np.ogrid[: size_hw[0], : size_hw[1]]
    inverse_depth = at_origin[indices] + slopes[indices, 0] * columns + slopes[indices, 1] * rows
    lowest, highest = faces[..., 2].min(1), faces[..., 2].max(1)
    return indices, inverse_depth.clip(lowest[indices], highest[indices])
