"""The arrays and sensors that a segmenter takes."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from random_models import make_noise_image, make_random_model

import eadnet
from eadnet.media.sample import load_sample
from eadnet.model.bands import Bands, scale_to_pixels
from eadnet.model.geometry import TrainingScale

THERMAL_BANDS = Bands("uint16", ((7000, 9000),))


@pytest.fixture(scope="module")
def segmenter():
    return eadnet.load(size=48)


@pytest.fixture(scope="module")
def image():
    return load_sample((60, 80))


def test_gray_array_equals_three_equal_bands(segmenter, image):
    gray = image[..., 1]
    expected = segmenter(np.dstack([gray] * 3))
    for array in (gray, gray[..., None]):
        np.testing.assert_array_equal(segmenter(array).overlay(), expected.overlay())


def test_alpha_is_ignored(segmenter, image):
    alpha, expected = make_noise_image((60, 80))[..., :1], segmenter(image).overlay()
    np.testing.assert_array_equal(segmenter(np.dstack([image, alpha])).overlay(), expected)
    bgra = np.dstack([image[..., ::-1], alpha])
    np.testing.assert_array_equal(segmenter(bgra, bgr=True).overlay()[..., ::-1], expected)


@pytest.mark.parametrize("convert", [lambda a: a.astype(np.uint16) << 4, lambda a: a / 255])
def test_8_bit_model_takes_the_depth_that_the_values_show(segmenter, image, convert):
    np.testing.assert_array_equal(segmenter(convert(image)).labels, segmenter(image).labels)


def test_thermal_model_scales_raw_samples(image):
    samples = 6900 + 9 * image[..., 1].astype(np.uint16)
    pixels = scale_to_pixels(samples[..., None], THERMAL_BANDS)
    expected = eadnet.load(make_random_model(size=48))(pixels)
    segmenter = eadnet.load(make_random_model(size=48, bands=THERMAL_BANDS))
    for array in (samples, samples.astype(np.int32), samples.astype(">u2")):
        result = segmenter(array)
        np.testing.assert_array_equal(result.confidence, expected.confidence)
        np.testing.assert_array_equal(result.overlay(), expected.overlay())


def test_four_band_model_reads_the_fourth_band(image):
    segmenter = eadnet.load(make_random_model(size=48, bands=Bands("uint8", ((0, 255),) * 4)))
    samples = np.dstack([image, make_noise_image((60, 80))[..., :1]])
    result = segmenter(samples)
    assert (result.confidence != segmenter(samples * np.uint8([1, 1, 1, 0])).confidence).any()
    from_opencv = segmenter(samples[..., [2, 1, 0, 3]], bgr=True)
    np.testing.assert_array_equal(from_opencv.confidence, result.confidence)
    np.testing.assert_array_equal(from_opencv.overlay()[..., ::-1], result.overlay())
    with pytest.raises(eadnet.ImageError, match="3 bands, but the model takes 4"):
        segmenter(image)


@pytest.mark.parametrize(
    ("bands", "samples"),
    [
        (THERMAL_BANDS, np.full((8, 8), 200, np.uint8)),
        (THERMAL_BANDS, np.full((8, 8), 0.5, np.float32)),
        (Bands("float32", ((0, 6),)), np.arange(0, 6400, 100, np.uint16).reshape(8, 8)),
    ],
    ids=["rendered", "normalized", "millimeters"],
)
def test_samples_in_another_unit_are_rejected(bands, samples):
    with pytest.raises(eadnet.ImageError, match=f"raw {bands.dtype}"):
        eadnet.load(make_random_model(bands=bands))(samples)


def test_tiled_model_segments_a_map_at_the_scale_of_its_tiles():
    model = replace(make_random_model(size=32), training_scale=TrainingScale(32, is_tiled=True))
    large_map = make_noise_image((160, 192))
    expected = eadnet.load(model, size="native")(large_map).labels
    np.testing.assert_array_equal(eadnet.load(model)(large_map).labels, expected)


def test_image_much_larger_than_in_training_gets_a_warning():
    model = replace(make_random_model(size=32), training_scale=TrainingScale(32))
    with pytest.warns(UserWarning, match="--size native"):
        eadnet.load(model)(make_noise_image((160, 192)))
    with warnings.catch_warnings(action="error"):
        eadnet.load(model)(make_noise_image((64, 192)))
        eadnet.load(model, size=160)(make_noise_image((160, 192)))
