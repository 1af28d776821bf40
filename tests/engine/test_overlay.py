import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from random_models import make_noise_image

from eadnet import EadnetError
from eadnet.engine.overlay import blend
from eadnet.media import drawing


@given(
    height=st.integers(1, 20),
    width=st.integers(1, 200),
    opacity=st.floats(0, 1),
    plane=st.booleans(),
    threads=st.integers(1, 3),
    clear_label=st.none() | st.integers(0, 254),
)
def test_the_kernel_blends_like_numpy(height, width, opacity, plane, threads, clear_label):
    image, labels = (
        make_noise_image((height, width)),
        make_noise_image((height, width), 1)[..., 0] % 255,
    )
    colors = make_noise_image((255, 1), 2)[:, 0]
    if plane:
        image, colors = image[..., 0], colors[:, 0]
    expected = drawing.blend(image, labels, colors, opacity, clear_label)
    actual = blend(image, labels, colors, opacity, threads, clear_label)
    np.testing.assert_array_equal(actual, expected)


def test_labels_of_another_size_are_refused():
    with pytest.raises(EadnetError, match="do not fit"):
        blend(make_noise_image((4, 4)), np.zeros((4, 5), np.uint8), [(0, 0, 0)], 0.5)
