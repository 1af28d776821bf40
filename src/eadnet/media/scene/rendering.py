"""Projecting and shading meshes."""

from collections.abc import Sequence

import numpy as np

from eadnet.media.images import Pixels
from eadnet.media.scene.geometry import CLASSES, Array, Mesh, compute_normals, normalize
from eadnet.media.scene.materials import mix_colors, sample_value_noise
from eadnet.media.scene.rasterization import rasterize

_CAMERA_POSITION = np.array([0.0, 1.5, 0.0])
_FOCAL_LENGTH = 1.25  # In image heights.
_HORIZON_ROW = 0.53  # As a fraction of the image height.
_SUN_DIRECTION = normalize(np.array([-0.42, 0.72, -0.55]))
_ZENITH = np.array([0.0, 1.0, 0.0])
_SUNLIGHT, _SKYLIGHT, _HAZE = np.array([[1.0, 0.92, 0.78], [0.66, 0.7, 0.78], [0.7, 0.76, 0.84]])


def render(meshes: Sequence[Mesh], size_hw: tuple[int, int]) -> tuple[Pixels, Pixels]:
    """Return the uint8 (H, W, 3) RGB image and the uint8 (H, W) labels of `meshes`."""
    focal = _FOCAL_LENGTH * size_hw[0] * np.array([1, -1])
    center = np.array([size_hw[1] / 2, size_hw[0] * _HORIZON_ROW])
    projected = [_project_faces(mesh.faces, focal, center) for mesh in meshes]
    face_indices, inverse_depth = rasterize(projected, size_hw)
    rays = np.ones((*size_hw, 3))
    rays[..., :2] = (np.indices(size_hw)[::-1].transpose(1, 2, 0) + 0.5 - center) / focal

    is_hit = face_indices >= 0
    hit_faces = face_indices[is_hit]
    face_counts = [len(mesh.faces) for mesh in meshes]
    mesh_indices = np.repeat(np.arange(len(meshes)), face_counts)[hit_faces]
    all_faces = np.concatenate([mesh.faces for mesh in meshes])
    normals = normalize(compute_normals(all_faces))[hit_faces]
    points = _CAMERA_POSITION + rays[is_hit] / inverse_depth[is_hit, None]
    light = np.empty(rays.shape)
    light[is_hit] = _shade_points(meshes, mesh_indices, points, normals, size_hw[0])
    light[~is_hit] = _compute_sky_color(normalize(rays[~is_hit]))
    labels = np.full(size_hw, CLASSES.index("sky"), np.uint8)
    labels[is_hit] = np.array([CLASSES.index(mesh.label) for mesh in meshes])[mesh_indices]
    return (255 * light.clip(0, 1) ** (1 / 2.1)).round().astype(np.uint8), labels


def _project_faces(faces: Array, focal: Array, center: Array) -> Array:
    inverse_depth = 1 / faces[..., 2:]
    return np.concatenate(
        [(faces - _CAMERA_POSITION)[..., :2] * inverse_depth * focal + center, inverse_depth], -1
    )


def _shade_points(
    meshes: Sequence[Mesh], mesh_indices: Array, points: Array, normals: Array, height: int
) -> Array:
    """Return the (N, 3) linear RGB radiance of `points`, which lie on `meshes[mesh_indices]`."""
    offset_points = points + 0.06 * normals
    sun = _compute_visibility(meshes, offset_points, _SUN_DIRECTION, 0.07, height)
    sun *= (normals @ _SUN_DIRECTION).clip(0)
    sky = _compute_visibility(
        meshes, offset_points + 0.5 * normals * (1, 0, 1), _ZENITH, 0.35, height
    )
    sky += (1 - sky) * (0.08 + points[:, 1] / 3).clip(0, 0.55)  # Ambient light.
    sky *= 0.78 + 0.22 * normals[:, 1]
    light = sun[:, None] * _SUNLIGHT + sky[:, None] * _SKYLIGHT
    for mesh_index in np.unique(mesh_indices):
        mesh, point_indices = meshes[mesh_index], np.flatnonzero(mesh_indices == mesh_index)
        light[point_indices] *= mesh.material(points[point_indices], normals[point_indices])
        if mesh.reflectivity:
            light[point_indices] += mesh.reflectivity * _compute_reflection(
                points[point_indices], normals[point_indices]
            )
    return mix_colors(light, _HAZE, 1 - np.exp(-((points[:, 2] / 420) ** 1.5)))


def _compute_visibility(
    meshes: Sequence[Mesh], points: Array, direction: Array, blur_m: float, height: int
) -> Array:
    """Return the fraction, 0 to 1, of the light from `direction` that reaches each point."""
    scale = np.array([height / 40, height / 40, 1])  # The shadow map covers 40 m by 80 m.

    def project_to_shadow_map(positions: Array) -> Array:
        ground = positions - positions[..., 1:2] * direction / direction[1]
        coordinates = np.stack(
            [ground[..., 0] + 20, 80 - ground[..., 2], positions[..., 1] + 1], -1
        )
        return np.asarray(coordinates * scale)

    _, shadow_map = rasterize(
        [project_to_shadow_map(mesh.faces) for mesh in meshes], (2 * height, height)
    )
    projected, rng, sample_count = project_to_shadow_map(points), np.random.default_rng(0), 8
    visible_count = np.zeros(len(points))
    for _ in range(sample_count):
        column, row = (
            (projected[:, :2] + rng.normal(0, blur_m * scale[0], (len(projected), 2))).astype(int).T
        )
        occluder_height = shadow_map[row.clip(0, 2 * height - 1), column.clip(0, height - 1)]
        visible_count += occluder_height < projected[:, 2] + 0.15 + blur_m / 2
    return visible_count / sample_count


def _compute_reflection(points: Array, normals: Array) -> Array:
    """Return the sky and an approximate skyline as a glossy surface reflects them."""
    view = normalize(points - _CAMERA_POSITION)
    cosine = (view * normals).sum(1, keepdims=True)
    mirrored = view - 2 * cosine * normals
    skyline = 0.12 + 0.55 * np.abs(mirrored[:, 0]) * sample_value_noise(
        mirrored[:, 0], mirrored[:, 2], 0.2
    )
    street = (
        0.3
        * sample_value_noise(mirrored[:, 0] + points[:, 2] / 9, mirrored[:, 1], 0.1)[:, None] ** 2
    )
    world = mix_colors(street, 2.2 * _compute_sky_color(mirrored), (mirrored[:, 1] - skyline) * 25)
    return np.asarray(world * (0.07 + 0.6 * (1 - np.abs(cosine)) ** 4))


def _compute_sky_color(rays: Array) -> Array:
    elevation = rays[:, 1].clip(0)
    clear = mix_colors((0.93, 0.97, 1.0), (0.5, 0.74, 1.0), elevation * 2.1)
    clouds = sample_value_noise(
        rays[:, 0] / (elevation + 0.15), rays[:, 2] / (elevation + 0.15), 0.7, octaves=5
    )
    return mix_colors(clear, (1.0, 1.0, 1.0), (clouds - 0.42) * 4.5)
