"""Masks, probabilities, regions, regions of interest and smoothing."""

import json
import pickle
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from random_models import compute_reference_logits, make_noise_image, make_random_model

import eadnet
from eadnet.backends.decoding import LogitDecoder
from eadnet.media.sample import load_sample
from eadnet.model.architecture import IMAGE, ConcatConv, Pointwise
from eadnet.regions import encode_region, find_regions
from eadnet.smoothing import TemporalSmoother


@pytest.fixture(scope="module")
def segmenter():
    return eadnet.load(size=192)


@pytest.fixture(scope="module")
def image():
    return load_sample((288, 384))


def load_with_classes(*classes):
    return eadnet.load(replace(make_random_model("pyramid", len(classes)), classes=classes))


def test_probabilities_are_the_softmax_of_the_logits():
    model, image = make_random_model("pyramid", 3), make_noise_image((37, 50))
    result = eadnet.load(model, precision="float32")(image)
    exponentials = np.exp(compute_reference_logits(model, image))
    expected = exponentials / exponentials.sum(axis=2, keepdims=True)
    actual = np.dstack([result.probability(name) for name in model.classes])
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    np.testing.assert_allclose(
        result.probability("class 0", "class 2", "class 0"), 1 - expected[..., 1], atol=2e-3
    )


def test_masks_combine_classes_and_thresholds(segmenter, image):
    result = segmenter(image)
    union = result.mask("road") | result.mask("sky")
    np.testing.assert_array_equal(result.mask("road", "sky"), union)
    confident, generous = (result.mask("road", threshold=value) for value in (0.9, 0.01))
    np.testing.assert_array_equal(confident, result.probability("road") > 0.9)
    assert confident.sum() < result.mask("road").sum() < generous.sum()
    for names, threshold in [((), None), (("road",), 90), ((["road"],), None)]:
        with pytest.raises(eadnet.OptionError):
            result.mask(*names, threshold=threshold)


def test_class_names_match_in_any_letter_case():
    result = load_with_classes("Weed", "Tür", "crop", "CROP")(make_noise_image((30, 40)))
    result.labels[0, :4] = range(4)
    for name, index in [("weed", 0), ("TU\u0308R", 1), ("crop", 2), ("CROP", 3)]:
        np.testing.assert_array_equal(result.mask(name), result.labels == index)
    with pytest.raises(eadnet.OptionError, match="ambiguous"):
        result.mask("Crop")


def test_overlay_leaves_the_background_clear():
    image = make_noise_image((30, 40))
    result = load_with_classes("weed", "Background")(image)
    result.labels[:10], result.labels[10:] = 0, 1
    np.testing.assert_array_equal(result.overlay(1)[10:], image[10:])
    assert (result.overlay(1)[:10] == result.colours[0]).all()


@pytest.mark.parametrize("view", [lambda a: a, lambda a: a[..., ::-1], lambda a: a[5:, 3:]])
def test_result_does_not_change_when_the_array_is_reused(segmenter, image, view):
    buffer = image.copy()
    result, expected = segmenter(view(buffer)), segmenter(view(image))
    buffer[:] = 0
    np.testing.assert_array_equal(result.confidence, expected.confidence)
    np.testing.assert_array_equal(result.overlay(), expected.overlay())


def test_reusing_an_array_that_was_too_large_to_copy_is_detected(segmenter, image):
    buffer = image.repeat(7, axis=0).repeat(7, axis=1)
    result, expected = segmenter(buffer), segmenter(buffer.copy())
    np.testing.assert_array_equal(result.overlay(0), buffer)
    buffer[:] = 0
    np.testing.assert_array_equal(result.confidence, expected.confidence)
    with pytest.raises(eadnet.ImageError, match="array has changed"):
        result.overlay()


def test_confidence_at_a_huge_working_size_does_not_read_the_array_again():
    layers = (ConcatConv("down", IMAGE, 16), Pointwise("classifier", ("down",), 2))
    segmenter = eadnet.load(make_random_model(layers, 2))
    buffer = np.full((3200, 3200, 3), 255, np.uint8)
    result, expected = segmenter(buffer), segmenter(buffer[:64, :64]).confidence[32, 32]
    buffer[:] = 0
    assert result.confidence[1600, 1600] == pytest.approx(expected, abs=1e-5)


def test_enlarged_probabilities_are_close_to_the_softmax_at_every_pixel():
    result = eadnet.load(size=240)(load_sample((720, 960)))
    assert result.inference.softmax_hw == (240, 320)
    exact = LogitDecoder(result.inference.logits(), (720, 960), (0, 0))
    np.testing.assert_allclose((result.labels == exact.compute_labels()).mean(), 1, atol=1e-4)
    road = result.probability("road")
    assert (road <= result.confidence + 1e-4).all()
    for actual, class_index in (result.confidence, None), (road, result.classes.index("road")):
        errors = abs(actual - exact.compute_probability(class_index))
        assert errors.mean() < 0.005 and np.percentile(errors, 99) < 0.1


@pytest.mark.parametrize(
    ("size", "roi_xywh"), [(96, None), (48, None), ("native", (100, 90, 70, 61))]
)
def test_result_can_be_pickled(size, roi_xywh):
    result = eadnet.load(size=size)(load_sample((151, 203)), roi_xywh=roi_xywh)
    copy, regions = pickle.loads(pickle.dumps((result, result.regions())))
    np.testing.assert_array_equal(copy.labels, result.labels)
    np.testing.assert_array_equal(copy.overlay(), result.overlay())
    np.testing.assert_allclose(copy.confidence, result.confidence, atol=1e-3)
    np.testing.assert_allclose(copy.probability("sky"), result.probability("sky"), atol=1e-3)
    assert regions[0].confidence == pytest.approx(result.regions()[0].confidence, abs=1e-3)


@settings(max_examples=200)
@given(
    arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=14), elements=st.integers(0, 2))
)
def test_regions_equal_opencv_connected_components(labels):
    confidence = np.random.default_rng(0).random(labels.shape, np.float32)
    segmentation = SimpleNamespace(labels=labels, classes=("0", "1", "2"), confidence=confidence)
    expected = {}
    for class_index in range(3):
        mask = (labels == class_index).astype(np.uint8)
        count, components, statistics, centers = cv2.connectedComponentsWithStats(mask)
        for index in range(1, count):
            key = str(class_index), *statistics[index].tolist(), *centers[index].round(6).tolist()
            expected[key] = components == index

    regions = find_regions(segmentation, range(3), min_area=1)
    assert len(regions) == len(expected)
    for region in regions:
        mask = expected[region.name, *region.box_xywh, region.area, *np.round(region.center_xy, 6)]
        assert region.confidence == pytest.approx(confidence[mask].mean(), abs=1e-5)
        filled = cv2.drawContours(np.zeros_like(labels), region.contours, -1, 1, cv2.FILLED)
        np.testing.assert_array_equal(filled, mask)


def test_regions_are_filtered_sorted_and_encoded(segmenter, image):
    result = segmenter(image)
    areas = [region.area for region in result.regions()]
    assert (sum(areas), areas) == (result.labels.size, sorted(areas, reverse=True))
    assert [region.area for region in result.regions(min_area=areas[3])] == areas[:4]
    assert result.regions(min_area=result.labels.size) == []
    roads = result.regions("Road")
    assert sum(region.area for region in roads) == result.mask("road").sum()
    encoded = json.loads(json.dumps(encode_region(roads[0])))
    assert (encoded["name"], encoded["box_xywh"]) == ("road", list(roads[0].box_xywh))


def test_absent_class_has_no_regions(segmenter, image):
    result = segmenter(image)
    result.labels[:] = 0
    assert result.regions("road") == []


def test_roi_agrees_with_the_crop_of_the_whole_result(segmenter, image):
    whole, part = segmenter(image), segmenter(image, roi_xywh=(30, 180, 300, 108))
    window = np.s_[180:, 30:330]
    assert (part.labels == whole.labels[window]).mean() > 0.9
    assert part.confidence.shape == part.probability("road").shape == (108, 300)
    np.testing.assert_array_equal(part.overlay(0), image[window])
    np.testing.assert_array_equal(segmenter(image, roi_xywh=(0, 0, 384, 288)).labels, whole.labels)
    shrunk = segmenter(image[::2, ::2], output_hw=(288, 384), roi_xywh=(30, 180, 300, 108))
    assert shrunk.labels.shape == (108, 300)


@pytest.mark.parametrize(
    "roi_xywh", [(0, 0, 385, 10), (-1, 0, 5, 5), (0, 0, 0, 5), (0, 0, 0.5, 0.5), (1, 2, 3), 7]
)
def test_invalid_roi_is_rejected(segmenter, image, roi_xywh):
    with pytest.raises(eadnet.OptionError, match=r"roi_xywh|region of interest"):
        segmenter(image, roi_xywh=roi_xywh)


def test_smoothing_halves_the_flicker_of_a_slow_pan(image):
    def measure_flicker(results):
        return np.mean([a.labels[:, 1:] != b.labels[:, :-1] for a, b in pairwise(results)])

    segmenter, smoother = eadnet.load(size="native"), TemporalSmoother()
    results = [segmenter(image[:, left : left + 352]) for left in range(16)]
    assert measure_flicker(map(smoother.smooth, results)) < measure_flicker(results) / 2


def test_smoothing_does_not_carry_labels_over_a_cut_or_a_size_change(segmenter, image):
    smoother = TemporalSmoother()
    smoother.smooth(segmenter(image))
    for frame in (image[::-1], image[:200]):
        result = segmenter(frame)
        np.testing.assert_array_equal(smoother.smooth(result).labels, result.labels)


@pytest.mark.parametrize("size_hw", [(1, 1), (9, 700), (700, 9)])
def test_smoothing_keeps_a_still_frame_of_any_size(size_hw):
    result = eadnet.load(make_random_model())(make_noise_image(size_hw))
    smoother = TemporalSmoother()
    smoother.smooth(result)
    assert (smoother.smooth(result).labels == result.labels).mean() > 0.99
