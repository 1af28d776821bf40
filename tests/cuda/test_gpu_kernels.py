"""The GPU engine against PyTorch. Without a GPU, tests/gpu runs this file in the interpreter."""

import os

import numpy as np
import pytest
import torch
from gpu_models import (
    CLASS_COUNT,
    MINIMAL_ARCHITECTURE,
    SENSOR_BANDS,
    make_nearly_constant_model,
    make_sensor_image,
    make_sensor_model,
    make_unusual_model,
)
from random_models import compute_reference_logits, make_noise_image, make_random_model

from eadnet.backends.pytorch import PyTorchBackend

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
if not (IS_INTERPRETED or torch.cuda.is_available()):
    pytest.skip("needs a CUDA device", allow_module_level=True)
pytest.importorskip("triton")

from eadnet.backends.gpu import GpuBackend  # noqa: E402
from eadnet.gpu import GpuEngine  # noqa: E402

DEVICE = "cpu" if IS_INTERPRETED else "cuda"
needs_gpu = pytest.mark.skipif(IS_INTERPRETED, reason="too slow in the interpreter")


def assert_matches_reference(model, size_hw, batch_size):
    images = np.stack([make_noise_image(size_hw, seed) for seed in range(batch_size)])
    logits = np.stack([compute_reference_logits(model, image) for image in images])
    expected = torch.tensor(logits).softmax(3)
    result = GpuEngine(model, device=DEVICE)(torch.tensor(images))
    label_probability = expected.gather(3, result.labels.cpu().long()[..., None])[..., 0]
    assert (label_probability / expected.amax(3)).min() > 0.98
    assert (result.compute_probability(1).cpu() / expected[..., 1] - 1).abs().max() < 0.03


def assert_backends_agree(model, *arguments):
    actual = GpuBackend(model, DEVICE).run(*arguments)
    expected = PyTorchBackend(model, "float32", "cpu").run(*arguments)
    assert (actual.labels == expected.labels).mean() > 0.99
    errors = abs(actual.confidence() - expected.confidence())
    assert errors.mean() < 0.001
    assert errors.max() < 0.02  # A resized pixel that lies between two values may round either way.


@pytest.mark.parametrize(
    ("size_hw", "batch_size"), [((13, 41), 1), pytest.param((203, 1101), 2, marks=needs_gpu)]
)
def test_unusual_architecture_matches_pytorch(size_hw, batch_size):
    assert_matches_reference(make_unusual_model(), size_hw, batch_size)


@needs_gpu
@pytest.mark.parametrize("network", ["pyramid", "paper"])
@pytest.mark.parametrize(("size_hw", "batch_size"), [((1, 1), 1), ((75, 90), 3), ((211, 1043), 1)])
def test_named_networks_match_pytorch(network, size_hw, batch_size):
    assert_matches_reference(make_random_model(network, CLASS_COUNT), size_hw, batch_size)


def test_nearly_constant_channel_keeps_its_resolution():
    assert_matches_reference(make_nearly_constant_model(), (3, 261), 2)


@pytest.mark.parametrize(
    ("image_hw", "working_hw", "output_hw", "bgr"),
    [
        ((11, 70), (4, 16), (11, 70), False),
        ((3, 5), (6, 16), (2, 3), True),
        ((3, 7), (3, 7), (3, 7), True),
        pytest.param((1080, 1920), (720, 1280), (1080, 1920), True, marks=needs_gpu),
        pytest.param((300, 500), (720, 1200), (301, 777), False, marks=needs_gpu),
        pytest.param((3001, 2003), (96, 64), (3001, 2003), False, marks=needs_gpu),
    ],
)
def test_resizing_matches_the_pytorch_backend(image_hw, working_hw, output_hw, bgr):
    model = make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT)
    assert_backends_agree(model, make_noise_image(image_hw), working_hw, output_hw, bgr)


@pytest.mark.parametrize("bands", SENSOR_BANDS.values(), ids=SENSOR_BANDS)
def test_sensor_bands_match_the_pytorch_backend(bands):
    image = make_sensor_image(bands, (2, 9))
    assert_backends_agree(make_sensor_model(bands), image, (2, 9), (2, 9), False)


def test_reversed_read_only_view_gives_the_labels_of_its_copy():
    backend = GpuBackend(make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT), DEVICE)
    view = make_noise_image((2, 30))[:, ::2, ::-1]
    view.flags.writeable = False
    actual, expected = (
        backend.run(image, (2, 15), (2, 15), False) for image in (view, view.copy())
    )
    np.testing.assert_array_equal(actual.labels, expected.labels)


def test_modified_logits_are_decoded():
    model, image = make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT), make_noise_image((3, 9))
    backends = GpuBackend(model, DEVICE), PyTorchBackend(model, "float32", "cpu")
    actual, expected = (backend.run(image, (3, 9), (3, 9), False) for backend in backends)
    np.testing.assert_allclose(actual.logits(), expected.logits(), atol=0.01)
    actual, expected = (inference.decode(-expected.logits()) for inference in (actual, expected))
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.probability(10), expected.probability(10), atol=0.001)
