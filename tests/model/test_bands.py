import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from eadnet import ModelError
from eadnet.model.bands import Bands, scale_to_pixels


@given(st.sampled_from([1, 3, 4]), st.sampled_from(["uint8", "uint16", "float32"]), st.integers(0))
def test_scaling_is_within_rounding_of_the_formula(band_count, dtype, seed):
    generator = np.random.default_rng(seed)
    samples = generator.uniform(0, 255, (5, 7, band_count)).astype(dtype)[::-1, ::2]
    lows, highs = generator.uniform(0, 99, band_count), generator.uniform(100, 255, band_count)
    pixels = scale_to_pixels(samples, Bands(dtype, tuple(zip(lows, highs, strict=True))))
    expected = np.clip((samples - lows) * 255 / (highs - lows), 0, 255)
    assert (pixels.shape, pixels.dtype) == ((5, 4, max(3, band_count)), np.uint8)
    assert abs(pixels - expected).max() <= 0.501


@pytest.mark.filterwarnings("error")
def test_non_finite_samples_are_clipped():
    samples = np.array([np.nan, -np.inf, np.inf, 3e38], np.float32).reshape(1, 4, 1)
    pixels = scale_to_pixels(samples, Bands("float32", ((-1, 1),)))
    assert pixels[0, :, 2].tolist() == [0, 0, 255, 255]


def test_8_bit_rgb_is_not_copied():
    image = np.zeros((2, 2, 3), np.uint8)
    assert scale_to_pixels(image, Bands()) is image


@pytest.mark.parametrize(
    "arguments",
    [
        ("int16", ((0, 1),)),
        ("uint8", ((0, 1),) * 2),
        ("uint16", ((5, 5),)),
        ("uint16", ((5, 4),)),
        ("float32", ((0, np.inf),)),
        ("float32", ((np.nan, 1),)),
    ],
)
def test_invalid_bands_are_rejected(arguments):
    with pytest.raises(ModelError, match="band"):
        Bands(*arguments)
