"""Synthetic street scenes with exact labels, for the bundled sample and for tests."""

from dataclasses import dataclass

import numpy as np

from eadnet.media.images import Pixels
from eadnet.media.scene.geometry import CLASSES
from eadnet.media.scene.rendering import render
from eadnet.media.scene.street import build_street

__all__ = ["CLASSES", "Scene", "draw_scene"]


@dataclass(frozen=True, eq=False)
class Scene:
    """A uint8 (H, W, 3) RGB image and its uint8 (H, W) labels, which index `CLASSES`."""

    image: Pixels
    labels: Pixels


def draw_scene(seed: int, size_hw: tuple[int, int] = (360, 480)) -> Scene:
    """Render a street as a car camera sees it. One `seed` gives one street at every size."""
    detail = float(np.clip(size_hw[0] / 1000, 0.12, 1.5))
    return Scene(*render(build_street(seed, detail), size_hw))
