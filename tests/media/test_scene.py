import numpy as np
import pytest

from eadnet.media.scene import CLASSES, draw_scene


def test_scene_is_deterministic_for_a_seed():
    first, again, other = (draw_scene(seed, (48, 64)) for seed in (1, 1, 2))
    assert np.array_equal(first.image, again.image)
    assert np.array_equal(first.labels, again.labels)
    assert (first.labels != other.labels).mean() > 0.05


def test_scene_has_every_class_and_one_layout_at_every_size():
    large, small = draw_scene(0, (180, 240)), draw_scene(0, (60, 80))
    assert set(np.unique(large.labels)) == set(range(len(CLASSES)))
    assert CLASSES[large.labels[-1, 120]] == "road"
    assert CLASSES[large.labels[0, 120]] == "sky"
    assert (large.labels[1::3, 1::3] == small.labels).mean() > 0.85


@pytest.mark.parametrize("size_hw", [(1, 1), (33, 7), (9, 101)])
def test_any_size_is_drawn(size_hw):
    scene = draw_scene(3, size_hw)
    assert (scene.image.shape, scene.labels.shape) == ((*size_hw, 3), size_hw)
