import numpy as np
import pytest
from PIL import Image

import eadnet
from eadnet.media.sample import SAMPLE_PATH, SAMPLE_SEED
from eadnet.media.scene import CLASSES, draw_scene


@pytest.fixture(scope="module")
def scene():
    return draw_scene(SAMPLE_SEED, (360, 480))


def test_bundled_sample_matches_draw_scene(scene):
    bundled = np.asarray(Image.open(SAMPLE_PATH).reduce(16), float)
    drawn = np.asarray(Image.fromarray(scene.image).reduce(8), float)
    assert np.abs(bundled - drawn).mean() < 5, "run scripts/draw_sample.py sample"


@pytest.mark.parametrize("model", ["camvid", "camvid-paper"])
def test_bundled_models_segment_the_samples_main_classes(scene, model):
    result = eadnet.load(model)(SAMPLE_PATH)
    for name in "road", "sky", "building", "tree", "car":
        found, truth = result.mask(name)[::2, ::2], scene.labels == CLASSES.index(name)
        assert (found & truth).sum() / (found | truth).sum() > 0.55, name
    assert not result.mask("pole")[:, -2:].any()  # An odd working width would cause this.
