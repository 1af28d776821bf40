import numpy as np
import pytest
import torch
from gpu_models import (
    CLASS_COUNT,
    SENSOR_BANDS,
    make_nearly_constant_model,
    make_sensor_image,
    make_sensor_model,
)
from random_models import compute_reference_logits, make_noise_image, make_random_model

from eadnet.backends import pytorch
from eadnet.backends.pytorch import PyTorchBackend
from eadnet.model.bands import scale_to_pixels


class LargestTensorMode(torch.overrides.TorchFunctionMode):
    element_count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.element_count = max(self.element_count, result.numel())
        return result


def run_at_native_size(model, image, precision="float32"):
    size_hw = image.shape[:2]
    return PyTorchBackend(model, precision, "cpu").run(image, size_hw, size_hw, False)


@pytest.mark.parametrize("max_elements", [1, 5000, 1 << 24])
def test_row_chunks_give_the_results_of_whole_logits(monkeypatch, max_elements):
    monkeypatch.setattr(pytorch, "MAX_CHUNK_ELEMENTS", max_elements)
    model, image = make_random_model("pyramid", CLASS_COUNT), make_noise_image((37, 50))
    expected = torch.tensor(compute_reference_logits(model, image)).softmax(2).numpy()
    actual = run_at_native_size(model, image)
    np.testing.assert_array_equal(actual.labels, expected.argmax(2))
    np.testing.assert_allclose(actual.confidence(), expected.max(2), atol=1e-5)
    np.testing.assert_allclose(actual.probability(3), expected[..., 3], atol=1e-5)


def test_logits_never_exist_at_the_output_size(monkeypatch):
    monkeypatch.setattr(pytorch, "MAX_CHUNK_ELEMENTS", 1 << 18)
    backend = PyTorchBackend(make_random_model("paper", 255), "float32", "cpu")
    with LargestTensorMode() as mode:
        backend.run(make_noise_image((200, 300)), (32, 48), (200, 300), False).confidence()
    assert 0 < mode.element_count < 255 * 200 * 300 / 20


@pytest.mark.parametrize("bands", SENSOR_BANDS.values(), ids=SENSOR_BANDS)
def test_samples_are_scaled_by_the_band_ranges(bands):
    model, image = make_sensor_model(bands), make_sensor_image(bands, (9, 14))
    expected = compute_reference_logits(model, scale_to_pixels(image, bands), coarse=True)
    np.testing.assert_allclose(run_at_native_size(model, image).logits(), expected, atol=1e-5)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_16_bit_precisions_resolve_a_nearly_constant_channel(precision):
    model, image = make_nearly_constant_model(), make_noise_image((20, 30))
    actual, expected = run_at_native_size(model, image, precision), run_at_native_size(model, image)
    assert abs(actual.confidence() - expected.confidence()).max() < 0.005
