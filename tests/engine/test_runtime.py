"""Raw bands, array layouts, and the outputs that the back end computes on demand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from random_models import (
    calibrate_model,
    compute_reference_logits,
    make_noise_image,
    make_random_model,
)

import eadnet
from eadnet.backends.engine import EngineBackend, choose_variant
from eadnet.engine.graph import IMAGE_EXTENT
from eadnet.engine.library import Library, load_engine_library
from eadnet.engine.structs import RunArgs
from eadnet.engine.variants import VARIANTS
from eadnet.model.architecture import IMAGE, ConcatConv, Pointwise
from eadnet.model.bands import Bands, scale_to_pixels
from eadnet.model.validation import MAX_LEVEL

FLOAT32 = next(variant for variant in VARIANTS if variant.name == "avx2_float32")
RANGES = ((20, 200), (0, 255), (100.5, 130), (3, 513))
sizes = st.tuples(st.integers(1, 150), st.integers(1, 90))


def make_one_layer_model(bands):
    first_layer = ConcatConv("down", IMAGE, 16, bands.image_channels)
    return make_random_model((first_layer, Pointwise("classifier", ("down",), 5)), bands=bands)


def make_backend(model):
    library = load_engine_library()
    return EngineBackend(library, model, choose_variant(library, model, "float32"), 2)


@settings(max_examples=60)
@given(
    dtype=st.sampled_from(["uint8", "uint16", "float32"]),
    band_count=st.sampled_from([1, 3, 4]),
    size_hw=sizes,
    working_hw=st.none() | sizes,
    threads=st.integers(1, 4),
    strip=st.sampled_from([0, 8]),
)
@example("uint16", 1, (3001, 9), (700, 16), 3, 0)
def test_raw_samples_give_the_result_of_scaled_pixels(
    run_engine, dtype, band_count, size_hw, working_hw, threads, strip
):
    bands = Bands(dtype, RANGES[:band_count])
    generator = np.random.default_rng(0)
    high = 256 if dtype == "uint8" else 600
    samples = generator.uniform(0, high, (*size_hw, band_count)).astype(dtype)
    if dtype == "float32":
        samples.flat[::7] = generator.choice([np.nan, np.inf, -np.inf, 0.5], samples.flat[::7].size)
    model = make_one_layer_model(bands)
    actual = run_engine(model, FLOAT32, samples, working_hw, threads=threads, strip=strip)

    pixel_model = replace(model, bands=Bands("uint8", ((0, 255),) * bands.image_channels))
    expected = run_engine(pixel_model, FLOAT32, scale_to_pixels(samples, bands), working_hw)
    np.testing.assert_equal(actual[1:], expected[1:])


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
def test_four_bands_match_pytorch(run_engine, variant):
    image = np.random.default_rng(0).integers(0, 256, (24, 40, 4), np.uint8)
    model = make_random_model("pyramid", bands=Bands("uint8", ((0, 255),) * 4))
    model = calibrate_model(model, image)
    logits, _, _ = run_engine(model, variant, image)
    expected = compute_reference_logits(model, image, coarse=True)
    tolerance = {"float32": 2e-5, "bfloat16": 0.03, "int8": 0.1}[variant.precision]
    assert abs(logits - expected).max() <= tolerance * abs(expected).max()


@pytest.mark.parametrize("working_hw", [(30, 50), (16, 32)])
@pytest.mark.parametrize(
    "make_view",
    [
        lambda rgba: rgba[..., :3],
        lambda rgba: rgba[::-1, :, 1:],
        lambda rgba: rgba[..., 2::-1],
        lambda rgba: rgba[:, ::-1, :3],
        lambda rgba: np.broadcast_to(rgba[..., :1], (30, 50, 3)),
        lambda rgba: np.broadcast_to(rgba[..., :1].copy(), (30, 50, 3)),
    ],
)
def test_any_strides_give_the_result_of_a_copy(make_view, working_hw):
    view = make_view(np.random.default_rng(0).integers(0, 256, (30, 50, 4), np.uint8))
    backend = make_backend(make_one_layer_model(Bands()))
    actual = backend.run(view, working_hw, (30, 50), False)
    expected = backend.run(view.copy(), working_hw, (30, 50), False)
    np.testing.assert_equal(actual.logits(), expected.logits())


@pytest.mark.parametrize("strip_rows", [0, 8])
def test_probabilities_and_decoding_follow_from_the_logits(monkeypatch, strip_rows):
    monkeypatch.setattr(Library, "get_strip_rows", lambda *_: strip_rows)
    inference = make_backend(make_random_model()).run(
        make_noise_image((50, 70)), (32, 48), (50, 70), False
    )
    logits = torch.tensor(inference.logits()).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(logits, (50, 70), mode="bilinear")[0].softmax(0)
    actual = [inference.probability(class_index) for class_index in range(5)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    reversed_inference = inference.decode(inference.logits()[..., ::-1])
    np.testing.assert_equal(reversed_inference.labels, 4 - inference.labels)
    with pytest.raises(IndexError):
        inference.probability(5)


@pytest.mark.parametrize("is_writable", [True, False])
def test_streamed_confidence_does_not_depend_on_the_callers_array(monkeypatch, is_writable):
    monkeypatch.setattr(Library, "get_strip_rows", lambda *_: 8)
    segmenter, buffer = eadnet.load(make_random_model()), make_noise_image((40, 56))
    expected = segmenter(buffer).confidence
    view = buffer.view()
    view.flags.writeable = is_writable
    result = segmenter(view)
    buffer.fill(0)
    np.testing.assert_equal(result.confidence, expected)


def test_shared_structs_reject_unknown_fields_and_leave_room_for_every_level():
    assert MAX_LEVEL < IMAGE_EXTENT
    with pytest.raises(AttributeError):
        RunArgs().threads = 1
