"""The bundled street image that `eadnet predict` segments when it has no source."""

from pathlib import Path

import numpy as np
from PIL import Image

from eadnet.media.formats import check_pixel_count
from eadnet.media.images import Pixels

SAMPLE_SEED = 6
SAMPLE_PATH = Path(__file__).with_name("sample.jpg")
"""`draw_scene(SAMPLE_SEED)` at 960x720, rendered by scripts/draw_sample.py."""


def load_sample(size_hw: tuple[int, int]) -> Pixels:
    """Return the sample as uint8 (H, W, 3) RGB, resized to `size_hw`."""
    check_pixel_count(*size_hw)
    with Image.open(SAMPLE_PATH) as sample:
        return np.array(sample.resize(size_hw[::-1]))
