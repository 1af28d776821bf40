"""Every variant's kernels against the PyTorch modules."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from random_models import (
    calibrate_model,
    compute_reference_logits,
    make_noise_image,
    make_random_model,
)

from eadnet.engine.variants import VARIANTS
from eadnet.model.architecture import (
    IMAGE,
    NETWORKS,
    Block,
    ConcatConv,
    Depthwise,
    Merge,
    Pointwise,
)

TOLERANCE = {"float32": 2e-5, "bfloat16": 0.03, "int8": 0.1}
"""The largest error, as a fraction of the largest logit."""

FLOAT32 = next(variant for variant in VARIANTS if variant.name == "avx2_float32")
each_variant = pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.name)
sizes = st.tuples(st.integers(1, 70), st.integers(1, 150))
networks = st.sampled_from(sorted(NETWORKS))


def resize_bilinearly(planes, size_hw):
    return torch.nn.functional.interpolate(planes, size_hw, mode="bilinear")


def assert_close(logits, expected, precision):
    assert abs(logits - expected).max() <= TOLERANCE[precision] * abs(expected).max()


@each_variant
@settings(max_examples=8)
@given(network=networks, size_hw=sizes, seed=st.integers(0, 3))
@example(network="paper", size_hw=(1, 1), seed=0)
@example(network="paper", size_hw=(211, 219), seed=0)  # the widest taps land inside the image
@example(network="pyramid", size_hw=(9, 3301), seed=0)
@example(network="paper", size_hw=(3, 3301), seed=0)  # several chunks of operands in a row
def test_logits_match_pytorch(run_engine, variant, network, size_hw, seed):
    image = make_noise_image(size_hw, seed)
    model = calibrate_model(make_random_model(network, 5, seed), image)
    logits, _, _ = run_engine(model, variant, image)
    assert_close(logits, compute_reference_logits(model, image, coarse=True), variant.precision)


@settings(max_examples=6)
@given(network=networks, size_hw=sizes, working_hw=st.none() | sizes)
def test_int8_is_bit_exact_across_instruction_sets(run_engine, network, size_hw, working_hw):
    model = calibrate_model(make_random_model(network), make_noise_image((40, 40), seed=1))
    first, *others = (
        run_engine(model, variant, make_noise_image(size_hw), working_hw)[:2]
        for variant in VARIANTS
        if variant.quantized
    )
    for other in others:
        np.testing.assert_equal(other, first)


@each_variant
@settings(max_examples=6)
@given(size_hw=sizes, working_hw=sizes, classes=st.sampled_from([1, 2, 11, 17, 255]))
@example(size_hw=(61, 149), working_hw=(30, 22), classes=11)  # an enlarged output
def test_labels_and_confidence_follow_from_the_logits(
    run_engine, variant, size_hw, working_hw, classes
):
    architecture = (ConcatConv("down", IMAGE, 16), Pointwise("classifier", ("down",), classes))
    image = make_noise_image(size_hw)
    model = calibrate_model(make_random_model(architecture, classes), image)
    coarse, labels, confidence = run_engine(model, variant, image, working_hw)

    coarse = torch.tensor(coarse).permute(2, 0, 1)[None]
    covered_hw = [side + working % 2 for side, working in zip(size_hw, working_hw, strict=True)]
    logits = resize_bilinearly(coarse, covered_hw)[0, :, : size_hw[0], : size_hw[1]]
    label_logits = logits.gather(0, torch.tensor(labels).long()[None])[0]
    np.testing.assert_allclose(label_logits, logits.amax(0), atol=1e-4)
    expected = logits.softmax(0).amax(0)
    pairs = zip(size_hw, working_hw, strict=True)
    if all(side >= 2 * working and working % 2 == 0 for side, working in pairs):
        small = resize_bilinearly(coarse, working_hw).softmax(1).amax(1, keepdim=True)
        expected = resize_bilinearly(small, size_hw)[0, 0]
    np.testing.assert_allclose(confidence, expected, atol=1e-4)


@each_variant
@pytest.mark.parametrize("offset", [6.7, -6.7])
def test_small_signal_on_a_large_offset_is_preserved(run_engine, variant, offset):
    """The reference's zero padding lacks the offset, so the first row and column test the edges."""
    architecture = (
        ConcatConv("down2", IMAGE, 16),
        ConcatConv("down4", "down2", 64),
        Depthwise("skip", "down2", 2),
        Pointwise("classifier", ("down4", "skip"), 5),
    )
    model, image = (
        make_random_model(architecture),
        make_noise_image((9, 12)).repeat(4, 0).repeat(4, 1),
    )
    weights = {name: array.copy() for name, array in model.weights.items()}
    weights["down2.norm.weight"][-3:], weights["down2.norm.bias"][-3:] = 0.01, offset
    weights["down2.prelu.weight"][-3:] = 0.9
    mean = max(offset, 0.9 * offset)
    weights["down4.norm.running_mean"][-3:], weights["down4.norm.running_var"][-3:] = mean, 1e-6
    model = calibrate_model(replace(model, weights=weights), image)
    logits, _, _ = run_engine(model, variant, image)
    expected = compute_reference_logits(model, image, coarse=True)
    tolerance = {"float32": 1e-3, "bfloat16": 0.03, "int8": 0.05}[variant.precision]
    assert abs(logits - expected).max() <= tolerance * abs(expected).max()


@each_variant
@settings(max_examples=6)
@given(size_hw=sizes, working_hw=sizes, bgr=st.booleans())
def test_input_is_resized_like_pillow(run_engine, variant, size_hw, working_hw, bgr):
    architecture = (ConcatConv("down", IMAGE, 16), Pointwise("classifier", ("down",), 16))
    image = make_noise_image(size_hw)
    model = calibrate_model(make_random_model(architecture, 16), image, make_noise_image((50, 50)))
    input_pixels = np.ascontiguousarray(image[..., ::-1]) if bgr else image
    logits, _, _ = run_engine(model, variant, input_pixels, working_hw, bgr=bgr)

    resized = np.array(Image.fromarray(image).resize(working_hw[::-1], Image.Resampling.BILINEAR))
    expected, _, _ = run_engine(model, variant, resized)
    assert abs(logits - expected).max() < 0.08  # Pillow also rounds between its two passes


@st.composite
def draw_architecture(draw):
    """Draw any valid architecture, with forks and skip connections."""
    layers = [ConcatConv("0", IMAGE, 16)]
    shapes = {"0": (16, 1)}
    for name in map(str, range(1, draw(st.integers(1, 9)))):
        source = layers[-1].name
        channels, level = shapes[source]
        same_level = [other for other in shapes if shapes[other][1] == level]
        finer = [o for o in shapes if shapes[o][0] == channels and shapes[o][1] <= level]
        width, activated = draw(st.sampled_from([16, 48, 64, 128])), draw(st.booleans())
        other_sources = draw(st.lists(st.sampled_from(same_level), max_size=2))
        fine = draw(st.sampled_from(finer))
        options = [
            (Pointwise(name, (source, *other_sources), width, activated), (width, level)),
            (Merge(name, fine, source, activated), shapes[fine]),
            (Depthwise(name, source, 1), (channels, level)),
        ]
        if level < 5:
            options.append((Depthwise(name, source, 2), (channels, level + 1)))
        if level < 5 and (wider := {16: 64, 64: 128}.get(channels)):
            options += [(ConcatConv(name, source, wider), (wider, level + 1))] * 2
        if channels in (64, 128):
            options += [(Block(name, source, draw(st.integers(1, 6))), (channels, level))] * 3
        layer, shapes[name] = draw(st.sampled_from(options))
        layers.append(layer)
    return (*layers, Pointwise("classifier", (layers[-1].name,), 3))


@settings(max_examples=150)
@given(draw_architecture(), sizes, st.integers(1, 5), st.sampled_from([8, 32]))
def test_any_architecture_runs_whole_and_streamed(
    run_engine, architecture, size_hw, threads, strip
):
    model, image = make_random_model(architecture, 3), make_noise_image(size_hw)
    logits, *whole = run_engine(model, FLOAT32, image, threads=threads)
    assert_close(logits, compute_reference_logits(model, image, coarse=True), "float32")
    _, *streamed = run_engine(model, FLOAT32, image, threads=threads, strip=strip)
    np.testing.assert_equal(streamed, whole)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("working_hw", [(3001, 37), (1500, 20), (4000, 50)])
def test_streaming_a_tall_image_changes_nothing(run_engine, network, working_hw):
    model, image = make_random_model(network), make_noise_image((3001, 37))
    _, *whole = run_engine(model, FLOAT32, image, working_hw, threads=1)
    _, *streamed = run_engine(model, FLOAT32, image, working_hw, threads=3, strip=128)
    np.testing.assert_equal(streamed, whole)
