"""The random layout of a street."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator

from eadnet.media.scene import objects
from eadnet.media.scene.geometry import Mesh, make_box
from eadnet.media.scene.materials import make_asphalt_material, make_paving_material

_START_Z, _END_Z = 1.5, 110.0
_CAR_COLORS = (0.38, 0.4, 0.43), (0.01, 0.025, 0.09), (0.3, 0.012, 0.015), (0.02, 0.022, 0.025)


def build_street(seed: int, detail: float) -> list[Mesh]:
    """Build a two-lane street with shops on both sides, a park on one, traffic and people."""
    rng = np.random.default_rng(seed)
    left, right = -rng.uniform(2.2, 3.0), rng.uniform(4.4, 5.2)
    park_curb = rng.choice([left, right])
    meshes = [
        Mesh(
            make_box((left, -1, _START_Z), (right, 0, 2 * _END_Z)),
            "road",
            make_asphalt_material(left, right),
        )
    ]
    for curb in left, right:
        meshes += _build_roadside(rng, curb, curb == park_curb, detail)
    for x in -12.0, -7.0, -2.0, 3.0, 8.0, 13.0:
        meshes += objects.build_tree(
            rng, x, _END_Z + rng.uniform(0, 20), rng.uniform(13, 22), detail, bush=True
        )
    colors = rng.permutation(_CAR_COLORS)
    lanes = (right - 1.7, 9, 12), (0.1, 14, 19), (right - 1.9, 22, 28), (right - 2, 40, 55)
    for color, (x, nearest, farthest) in zip(colors, lanes, strict=True):
        meshes += objects.build_car(
            color, x + rng.uniform(-0.2, 0.2), rng.uniform(nearest, farthest), detail
        )
    return meshes + objects.build_cyclist(rng, left + 0.75, rng.uniform(11, 16), detail)


def _build_roadside(rng: Generator, curb: float, has_park: bool, detail: float) -> Iterator[Mesh]:
    outward = np.sign(curb)
    front = curb + outward * rng.uniform(3.0, 3.8)
    yield Mesh(
        make_box((curb, -1, _START_Z), (outward * 60, 0.12, 2 * _END_Z)),
        "sidewalk",
        make_paving_material(curb),
    )
    park_start = rng.uniform(14, 18) if has_park else _END_Z
    yield from _build_house_row(rng, front, _START_Z, park_start)
    if has_park:
        park_end = park_start + rng.uniform(18, 24)
        yield from objects.build_fence(front, park_start, park_end)
        for z in np.arange(park_start + 4, park_end, 7):
            yield from objects.build_tree(
                rng, front - outward * 0.5, z, rng.uniform(7.5, 10), detail
            )
        for z in np.arange(park_start + 2, park_end, 3.5):
            yield from objects.build_tree(
                rng, front + outward * 1.8, z, rng.uniform(3.5, 5), detail / 2, bush=True
            )
        yield from _build_house_row(rng, front, park_end, _END_Z)
    else:
        yield from objects.build_sign(curb + outward * 0.5, rng.uniform(11, 15))
    for z in np.arange(rng.uniform(16, 24), 80, 24):
        yield from objects.build_street_lamp(curb + outward * 0.4, z)
    for nearest in 12, 21:
        across = rng.uniform(1.2, 2.5)
        yield from objects.build_pedestrian(
            rng, curb + outward * across, nearest + rng.uniform(0, 6), detail
        )


def _build_house_row(rng: Generator, front: float, start: float, end: float) -> Iterator[Mesh]:
    while start < end:
        length = rng.uniform(6, 10) + start / 8
        stop = end if start + length + 4 > end else start + length
        yield from objects.build_house(
            rng, front + np.sign(front) * rng.uniform(0, 0.35), start, stop
        )
        start = stop
