"""The objects in a street. Each stands at (x, z). `detail`, about 1, scales its face count."""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from eadnet.media.scene.geometry import (
    Array,
    Mesh,
    compute_normals,
    make_box,
    make_cylinders,
    make_ellipsoid,
    normalize,
)
from eadnet.media.scene.materials import (
    BLACK,
    STORY_HEIGHT_M,
    WHITE,
    make_car_material,
    make_facade_material,
    make_plain_material,
)

_WALL_COLORS = (0.27, 0.2, 0.12), (0.2, 0.085, 0.055), (0.42, 0.36, 0.26), (0.14, 0.1, 0.075), WHITE
_SHOP_COLORS = (
    (0.025, 0.055, 0.04),
    (0.04, 0.045, 0.06),
    (0.09, 0.035, 0.025),
    (0.3, 0.27, 0.22),
    WHITE,
)
_CLOTHING_COLORS = (0.015, 0.02, 0.045), (0.11, 0.02, 0.02), (0.02, 0.02, 0.02), (0.09, 0.07, 0.04)
_SKIN_COLOR = (0.45, 0.27, 0.2)
_STEEL_COLOR = (0.1, 0.105, 0.11)


def build_house(rng: Generator, x: float, start: float, end: float) -> list[Mesh]:
    """Build a row house whose facade is at `x`, from z = `start` to z = `end`."""
    outward = np.sign(x)
    eaves = 0.9 + STORY_HEIGHT_M * rng.choice([2, 3, 3, 4])
    wall, bay = rng.choice(_WALL_COLORS), (end - start) / round((end - start) / 2.3)
    material = make_facade_material(wall, rng.choice(_SHOP_COLORS), start, bay)
    roof = make_box((x - 0.2 * outward, eaves, start), (x + 9 * outward, eaves + 2.8, end))
    roof[..., 0] += (roof[..., 1] > eaves + 1) * 0.98 * (x + 4.4 * outward - roof[..., 0])
    ledges = [
        make_box((x, y, start), (x - 0.16 * outward, y + 0.16, end)) for y in (3.4, eaves - 0.2)
    ]
    chimney = make_box(
        (x + 1.5 * outward, eaves, start + 0.1), (x + 2.9 * outward, eaves + 3.2, start + 0.7)
    )
    pots = np.array(
        [(x + offset * outward, eaves + 3.2, start + 0.4) for offset in (1.8, 2.2, 2.6)]
    )
    stack = np.concatenate([chimney, make_cylinders(pots, np.add(pots, (0, 0.5, 0)), 0.1, 4)])
    return [
        Mesh(make_box((x, 0, start), (x + 9 * outward, eaves, end)), "building", material),
        Mesh(roof, "building", make_plain_material((0.06, 0.055, 0.055), 0.5)),
        Mesh(stack, "building", make_plain_material(wall * 0.7, 0.5)),
        Mesh(np.concatenate(ledges), "building", make_plain_material((0.42, 0.39, 0.33), 0.4)),
    ]


def build_tree(
    rng: Generator, x: float, z: float, height: float, detail: float, *, bush: bool = False
) -> list[Mesh]:
    """Build a trunk and branches that end in leaf clusters. A `bush` branches at the ground."""
    fork = np.array([x, (0.05 if bush else 0.27) * height, z])
    crown = np.add(fork, (0, 0.34 * height, 0))
    reach = normalize(rng.normal(size=(70, 3))) * rng.uniform(0.2, 1, (70, 1)) ** 0.4
    clumps = crown + reach * (0.3, 0.34, 0.3) * height
    trunk = make_cylinders((x, 0, z), fork, (0.026 * height, 0.018 * height))
    wood = np.concatenate([trunk, make_cylinders(fork, clumps[:12], (0.011 * height, 0.02), 4)])
    green = (rng.uniform(0.09, 0.13), rng.uniform(0.125, 0.15), 0.055)
    count = int(40000 * detail**2 * min(1, 25 / z)) + 60
    leaf_rng = rng.spawn(1)[0]  # Keeps the state of `rng` independent of `detail`.
    spread = normalize(leaf_rng.normal(size=(count, 3))) * leaf_rng.random((count, 1)) ** 0.5
    centers = leaf_rng.choice(clumps, count) + spread * (0.085, 0.06, 0.085) * height
    return [
        Mesh(wood, "tree", make_plain_material((0.045, 0.037, 0.028), 0.8, 0.08)),
        Mesh(
            _make_leaves(leaf_rng, centers, 1.1 * height / count**0.5),
            "tree",
            make_plain_material(green, 1.5, 0.22),
        ),
    ]


def _make_leaves(rng: Generator, centers: Array, size: float) -> Array:
    """Return randomly oriented diamond faces, each with its front toward the camera."""
    length, width = normalize(rng.normal(size=(2, len(centers), 3))) * size
    faces = centers[:, None] + np.stack([length, width, -length, -width], axis=1)
    away = (compute_normals(faces) * centers).sum(1) > 0
    faces[away] = faces[away, ::-1]
    return np.asarray(faces)


def build_car(color: ArrayLike, x: float, z: float, detail: float) -> list[Mesh]:
    """Build a hatchback. Traffic drives on the left, so a car on the right is oncoming."""
    oncoming = x > 1.5
    ahead, segment_count = -1 if oncoming else 1, int(4 + 70 * detail * min(1, 12 / z))
    body = make_ellipsoid((0, 0.6, 0), (0.87, 0.4, 2.05), segment_count, 5)
    body[..., 1] -= 0.07 * (body[..., 1] - 0.3) * (body[..., 2] * ahead).clip(0) ** 2
    cabin = make_ellipsoid((0, 0.95, 0), (0.84, 0.52, 1.6), segment_count, 7)
    cabin *= 1 - (cabin[..., 1:2] - 0.9).clip(0) * (0.42, 0, 0.7)
    cabin[..., 2] -= 0.35 * ahead
    small = segment_count // 4 + 2
    mirrors = [
        make_ellipsoid((side, 1.02, 0.75 * ahead), (0.1, 0.06, 0.05), small, 3)
        for side in (-0.93, 0.93)
    ]
    hubs = [(x + side, 0.31, z + axle) for side in (-0.77, 0.77) for axle in (-1.27, 1.27)]
    tires = make_ellipsoid((0, 0, 0), (0.11, 0.31, 0.31), small * 2)
    tires[..., 0] = 0.11 * np.cbrt(tires[..., 0] / 0.11)
    rims = tires * (1.12, 0.6, 0.6)
    material = make_car_material(color, x, z, oncoming)
    return [
        Mesh(np.add(body, (x, 0, z)), "car", material, reflectivity=1),
        Mesh(np.add(cabin, (x, 0, z)), "car", material, reflectivity=1),
        Mesh(
            np.concatenate(mirrors) + np.array([x, 0, z]),
            "car",
            make_plain_material(BLACK),
            reflectivity=1,
        ),
        Mesh(np.concatenate([tires + hub for hub in hubs]), "car", make_plain_material(BLACK)),
        Mesh(
            np.concatenate([rims + hub for hub in hubs]),
            "car",
            make_plain_material((0.4,) * 3, 1.5, 0.06),
        ),
    ]


def build_pedestrian(rng: Generator, x: float, z: float, detail: float) -> list[Mesh]:
    """Build a walking person, seen from behind."""
    feet, segment_count = np.array([x, 0.12, z]), int(3 + 6 * detail)
    knees = [(-0.1, 0.47, 0.14), (0.1, 0.5, -0.06)]
    thighs = make_cylinders([(-0.09, 0.95, 0), (0.09, 0.95, 0)], knees, (0.1, 0.07))
    shins = make_cylinders(knees, [(-0.13, 0, 0.2), (0.1, 0.06, -0.35)], (0.07, 0.05))
    arms = make_cylinders(
        [(-0.2, 1.42, 0), (0.2, 1.42, 0)], [(-0.29, 0.82, -0.1), (0.28, 0.85, 0.2)], 0.052
    )
    coat = np.concatenate(
        [arms, make_ellipsoid((0, 1.16, 0), (0.21, 0.34, 0.14), segment_count, 3)]
    )
    hair = make_ellipsoid((0, 1.65, -0.01), (0.09, 0.095, 0.1), segment_count)
    return [
        Mesh(
            np.concatenate([thighs, shins]) + feet,
            "pedestrian",
            make_plain_material(_CLOTHING_COLORS[0], 0.7, 0.1),
        ),
        Mesh(
            coat + feet, "pedestrian", make_plain_material(rng.choice(_CLOTHING_COLORS), 0.7, 0.1)
        ),
        Mesh(
            make_ellipsoid((0, 1.58, 0), (0.075, 0.12, 0.085), segment_count) + feet,
            "pedestrian",
            make_plain_material(_SKIN_COLOR),
        ),
        Mesh(hair + feet, "pedestrian", make_plain_material((0.035, 0.022, 0.012))),
    ]


def build_cyclist(rng: Generator, x: float, z: float, detail: float) -> list[Mesh]:
    """Build a person on a bicycle, rotated slightly so that the wheels are visible."""
    turn = np.linspace(0, 2 * np.pi, 17)
    rim = 0.33 * np.stack([0 * turn, 1 + np.sin(turn), np.cos(turn)], axis=1)
    wheels = [
        make_cylinders(rim[:-1], rim[1:], 0.03, 4) + np.array([0, 0, axle])
        for axle in (-0.55, 0.55)
    ]
    joints = [(0, 0.33, -0.55), (0, 0.9, -0.2), (0, 0.3, 0), (0, 1, 0.4), (0, 0.33, 0.55)]
    bars = make_cylinders((-0.32, 1.02, 0.4), (0.32, 1.02, 0.4), 0.02)
    hips, knees = [(-0.11, 0.98, -0.2), (0.11, 0.98, -0.2)], [(-0.19, 0.8, 0.2), (0.17, 0.6, 0.05)]
    legs = (
        make_cylinders(hips, knees, (0.11, 0.07)),
        make_cylinders(knees, [(-0.15, 0.45, 0), (0.14, 0.15, 0)], 0.055),
    )
    arms = make_cylinders(
        [(-0.2, 1.42, 0), (0.2, 1.42, 0)], [(-0.33, 1.02, 0.4), (0.33, 1.02, 0.4)], 0.05
    )
    segment_count = int(3 + 6 * detail)
    pieces = [
        ([*wheels, make_cylinders(joints[:-1], joints[1:], 0.025, 4), bars], BLACK),
        (legs, (0.04, 0.055, 0.09)),
        (
            [arms, make_ellipsoid((0, 1.22, -0.1), (0.21, 0.29, 0.17), segment_count, 3)],
            rng.choice(_CLOTHING_COLORS),
        ),
        ([make_ellipsoid((0, 1.27, -0.28), (0.15, 0.19, 0.1), segment_count, 3)], (0.1, 0.11, 0.1)),
        ([make_ellipsoid((0, 1.56, 0.02), (0.075, 0.1, 0.085), segment_count)], _SKIN_COLOR),
        ([make_ellipsoid((0, 1.64, 0.02), (0.105, 0.075, 0.13), segment_count)], (0.4, 0.42, 0.45)),
    ]
    heading = np.array([[0.98, 0, 0.2], [0, 1, 0], [-0.2, 0, 0.98]])
    return [
        Mesh(
            np.concatenate(faces) @ heading + (x, 0, z),
            "bicyclist",
            make_plain_material(color, 0.7, 0.1),
        )
        for faces, color in pieces
    ]


def build_street_lamp(x: float, z: float) -> list[Mesh]:
    tip = (x - 1.1 * np.sign(x), 7.3, z)
    post = make_cylinders([(x, 0, z), (x, 7, z)], [(x, 7, z), tip], (0.085, 0.05))
    return [
        Mesh(
            np.concatenate([post, make_ellipsoid(tip, (0.35, 0.08, 0.13), 4)]),
            "pole",
            make_plain_material(_STEEL_COLOR),
        )
    ]


def build_sign(x: float, z: float) -> list[Mesh]:
    """Build a round no-parking sign above a white plate."""
    return [
        Mesh(
            make_cylinders((x, 0, z + 0.1), (x, 3.2, z + 0.1), 0.045),
            "pole",
            make_plain_material(_STEEL_COLOR),
        ),
        Mesh(
            make_ellipsoid((x, 3, z), (0.36, 0.36, 0.01), 10),
            "sign",
            make_plain_material((0.5, 0.02, 0.02)),
        ),
        Mesh(
            make_ellipsoid((x, 3, z - 0.03), (0.26, 0.26, 0.01), 10),
            "sign",
            make_plain_material((0.02, 0.08, 0.42)),
        ),
        Mesh(
            make_box((x - 0.27, 2.2, z), (x + 0.27, 2.6, z + 0.02)),
            "sign",
            make_plain_material(WHITE, 0.5, 0.04),
        ),
    ]


def build_fence(x: float, start: float, end: float) -> list[Mesh]:
    feet = np.array([(x, 0.1, z) for z in np.arange(start, end, 0.22)])
    bars = make_cylinders(feet, np.add(feet, (0, 1.35, 0)), 0.016, 3)
    rails = make_cylinders(
        [(x, y, start) for y in (0.3, 1.3)], [(x, y, end) for y in (0.3, 1.3)], 0.03, 4
    )
    return [Mesh(np.concatenate([bars, rails]), "fence", make_plain_material((0.25, 0.25, 0.24)))]
