"""Procedural materials: the albedo of each surface as a function of position."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from eadnet.media.scene.geometry import Array, Material

WHITE = (0.72, 0.71, 0.67)
BLACK = (0.012, 0.012, 0.014)
STORY_HEIGHT_M = 3.0
"""The height of each story above the ground floor, which is 0.5 m taller."""


@cache
def _get_noise_lattice() -> Array:
    return np.random.default_rng(0).random((256, 256))


def sample_white_noise(u: Array, v: Array) -> Array:
    """Return one random value in [0, 1] for each unit square of (u, v)."""
    return np.asarray(
        _get_noise_lattice()[np.floor(u).astype(int) & 255, np.floor(v).astype(int) & 255]
    )


def sample_value_noise(u: Array, v: Array, size: float, octaves: int = 2) -> Array:
    """Return fractal value noise around 0.5, whose largest features measure `size`."""
    total = np.zeros(u.shape)
    for octave in range(octaves):
        s, t = u * 2**octave / size + 17 * octave, v * 2**octave / size
        a, b = (w * w * (3 - 2 * w) for w in (s % 1, t % 1))
        near = sample_white_noise(s, t) * (1 - a) + sample_white_noise(s + 1, t) * a
        far = sample_white_noise(s, t + 1) * (1 - a) + sample_white_noise(s + 1, t + 1) * a
        total += (near * (1 - b) + far * b) / 2**octave
    return np.asarray(total / (2 - 2 ** (1 - octaves)))


def mix_colors(under: ArrayLike, over: ArrayLike, fraction: Array) -> Array:
    """Interpolate (N, 3) colors from `under` to `over` by `fraction`, clipped to [0, 1]."""
    weight = fraction.astype(float).clip(0, 1)[:, None]
    return np.asarray(np.asarray(under) * (1 - weight) + np.asarray(over) * weight)


def is_between(values: Array, low: float, high: float) -> Array:
    return (low < values) & (values < high)


def make_plain_material(
    color: ArrayLike, noise_strength: float = 0.0, size: float = 0.2
) -> Material:
    """Return `color`, modulated by noise of `noise_strength` with features of `size` meters."""

    def compute_albedo(points: Array, normals: Array) -> Array:
        x, y, z = points.T
        patches = sample_value_noise(x + z, y + z / 2, size) if noise_strength else np.zeros(len(x))
        return np.outer(np.exp(noise_strength * (2 * patches - 1)), np.asarray(color))

    return compute_albedo


def make_asphalt_material(left: float, right: float) -> Material:
    """Return a road surface with markings, between curbs at x = `left` and x = `right`."""

    def compute_albedo(points: Array, normals: Array) -> Array:
        x, _, z = points.T
        wear = (
            0.55
            + 0.35 * sample_value_noise(x, z / 12, 0.7, 4)
            + 0.25 * sample_value_noise(x, z / 2, 2.0, 5)
        )
        grit = 0.8 + 0.4 * sample_white_noise(x * 90, z * 45)
        color = np.outer(wear * grit, (0.115, 0.114, 0.122))
        fresh = 0.35 + sample_value_noise(x, z, 0.08)
        dashes = (np.abs(x - (left + right) / 2) < 0.055) & (z % 6 > 2.2)
        curb = np.minimum(x - left, right - x)
        lines = is_between(curb, 0.27, 0.35) | is_between(curb, 0.44, 0.52)
        color = mix_colors(
            mix_colors(color, WHITE, dashes * fresh), (0.42, 0.34, 0.12), lines * fresh * 0.7
        )
        return mix_colors(color, (0.03, 0.027, 0.022), 0.9 - curb * 4)

    return compute_albedo


def make_paving_material(curb: float) -> Material:
    """Return paving slabs behind a row of curbstones at x = `curb`."""

    def compute_albedo(points: Array, normals: Array) -> Array:
        x, _, z = points.T
        inset = np.abs(x - curb)
        u = (inset - 0.16) / 0.6
        v = z / 0.9 + np.floor(u) / 2
        tone = (
            0.45
            + 0.25 * sample_white_noise(u, v)
            + 0.5 * sample_value_noise(x, z, 0.9, 5)
            + 0.3 * (inset < 0.16)
        )
        tone *= np.where((u % 1 < 0.04) | (v % 1 < 0.04), 0.5, 1) * (0.4 + 0.6 * normals[:, 1])
        return np.outer(tone, (0.2, 0.18, 0.158))

    return compute_albedo


def make_facade_material(wall: ArrayLike, shop: ArrayLike, start: float, bay: float) -> Material:
    """Return a brick wall with windows above a shop. Bays are `bay` wide from z = `start`."""

    def compute_albedo(points: Array, normals: Array) -> Array:
        x, y, z = points.T
        along = np.where(np.abs(normals[:, 0]) > 0.5, z - start, x)
        brick = sample_white_noise(along / 0.23 + np.floor(y / 0.08) / 2, y / 0.08)
        stains = sample_value_noise(along + start, y / 3, 0.9, 4)
        color = np.outer((0.7 + 0.6 * brick) * (0.5 + stains), np.asarray(wall))
        across, up = np.abs(along % bay - bay / 2), (y - 0.5) % STORY_HEIGHT_M
        room = sample_white_noise(along / bay + 7 * np.floor(start), (y - 0.5) / STORY_HEIGHT_M)
        color = mix_colors(color, (0.4, 0.37, 0.3), (across < 0.68) & is_between(up, 0.62, 2.72))
        color = mix_colors(color, WHITE, (across < 0.55) & is_between(up, 0.78, 2.5))
        panes = (
            is_between(across, 0.025, 0.46)
            & is_between(up, 0.86, 2.42)
            & ~is_between(up, 1.6, 1.68)
        )
        glass = mix_colors(
            (0.012, 0.015, 0.02), (0.2, 0.24, 0.28), room**3 + 0.5 * (across > 0.5 - room / 3)
        )
        color = mix_colors(color, glass, panes)
        shopfront = (y < 3.4) & (np.abs(normals[:, 0]) > 0.5) & (along > 0.35)
        return mix_colors(
            color, _compute_shopfront_albedo(shop, along + start, y, bay / 2 - across), shopfront
        )

    return compute_albedo


def _compute_shopfront_albedo(
    color: ArrayLike, along: Array, y: Array, from_pillar: Array
) -> Array:
    glow = (
        sample_value_noise(along, y / 2, 0.9, 4) ** 3
        + 0.25 * sample_white_noise(along * 2.5, y * 2.2) ** 6
    )
    window = (from_pillar > 0.2) & is_between(y, 0.65, 2.6) & ~is_between(y, 2.08, 2.15)
    letters = (
        is_between(y, 2.96, 3.14)
        & (sample_white_noise(along * 14, y * 16) > 0.45)
        & (along % 7 > 4)
    )
    woodwork = np.outer(0.6 + 0.8 * sample_value_noise(along, y * 4, 0.8, 4), np.asarray(color))
    woodwork[is_between(y, 2.68, 2.76) | (y < 0.25)] *= 0.3
    return mix_colors(
        mix_colors(woodwork, np.outer(glow, (0.2, 0.19, 0.16)) + 0.01, window), WHITE, letters / 2
    )


def make_car_material(color: ArrayLike, x: float, z: float, oncoming: bool) -> Material:
    """Return the body of a car centered on (x, z), with windows, lamps, bumper and plate."""

    def compute_albedo(points: Array, normals: Array) -> Array:
        across, y, along = np.abs(points - (x, 0, z)).T
        side, end = np.abs(normals[:, 0]) > 0.78, (np.abs(normals[:, 0]) < 0.4) & (along > 0.6)
        glass = is_between(y, 0.99, 1.37) & ((side & (along > 0.05)) | end)
        arches = np.hypot(along - 1.27, y - 0.31) < 0.39
        seams = side & (y < 0.99) & ((along % 0.95 < 0.02) | is_between(y, 0.55, 0.59))
        tail = along > 1.7
        grille = tail & (
            is_between(y, 0.53, 0.555) | oncoming & (across < 0.4) & is_between(y, 0.62, 0.76)
        )
        body = mix_colors(color, BLACK, glass | arches | seams | grille | (y < 0.36))
        lamps = tail & is_between(across, 0.48, 0.84) & is_between(y, 0.66, 0.82)
        body = mix_colors(body, (0.8, 0.82, 0.85) if oncoming else (0.5, 0.012, 0.01), lamps)
        level = np.abs(y - (0.45 if oncoming else 0.68))
        plate = WHITE if oncoming else (0.7, 0.5, 0.05)
        body = mix_colors(body, plate, tail & (across < 0.26) & (level < 0.06))
        letters = (
            (across < 0.22)
            & (level < 0.035)
            & (sample_white_noise(points[:, 0] * 45, y * 30) > 0.5)
        )
        return mix_colors(body, BLACK, tail & letters)

    return compute_albedo
