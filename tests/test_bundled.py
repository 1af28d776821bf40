"""The bundled weights on the engine. Tests on CamVid only score these finished models."""

import subprocess
import sys

import numpy as np
import pytest
from random_models import compute_reference_logits

import eadnet
from eadnet.datasets import open_dataset
from eadnet.evaluation import evaluate
from eadnet.media.images import read_image
from eadnet.media.sample import load_sample
from eadnet.model.file import BUNDLED, read_model

for_each_model = pytest.mark.parametrize("name", BUNDLED)


@pytest.fixture(scope="module")
def camvid(shared_data):
    return open_dataset(shared_data / "camvid", splits=["val", "test"])


def assert_labels_match_pytorch(name, images):
    expected = np.array([compute_reference_logits(name, image).argmax(2) for image in images])
    for precision, min_agreement in {"float32": 0.9999, "bfloat16": 0.995, "int8": 0.97}.items():
        segmenter = eadnet.load(name, "native", precision)
        assert (expected == [segmenter(image).labels for image in images]).mean() >= min_agreement


@for_each_model
def test_the_engine_gives_pytorchs_labels_on_the_sample(name):
    assert_labels_match_pytorch(name, [load_sample((361, 483))])


@for_each_model
def test_the_engine_gives_pytorchs_labels_on_camvid(name, camvid):
    assert_labels_match_pytorch(
        name, [read_image(s.image_path) for s in camvid.splits["val"][::20]]
    )


@for_each_model
def test_scores_are_those_that_the_file_records(name, camvid):
    float32, int8 = (
        evaluate(eadnet.load(name, precision=precision), camvid, "test").scores.miou
        for precision in ("float32", "int8")
    )
    assert float32 == pytest.approx(read_model(name).provenance.scores["test"]["miou"], abs=0.05)
    assert float32 >= {"camvid": 71.6, "camvid-paper": 69.3}[name]
    assert int8 >= float32 - 0.5


@for_each_model
def test_the_file_is_calibrated_and_credits_its_data(name):
    assert eadnet.load(name).precision == "int8"
    provenance = read_model(name).provenance
    assert ("CamVid" in provenance.data, "CC BY-NC 4.0" in provenance.license) == (True, True)


@for_each_model
@pytest.mark.filterwarnings("error")
def test_a_phone_photo_gets_no_warning(name):
    assert eadnet.load(name)(np.zeros((3000, 4000, 3), np.uint8)).labels.shape == (3000, 4000)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("size_hw", "is_writable", "limit_mb"),
    [((1024, 2048), True, 250), ((20_000, 1000), False, 250), ((20_000, 1000), True, 250 + 60)],
)
def test_peak_memory_at_native_size(size_hw, is_writable, limit_mb):
    """A result keeps one copy of a writable array, so that the caller may reuse that array."""
    program = f"""
import eadnet, numpy
image = numpy.ones((*{size_hw}, 3), numpy.uint8)
image.flags.writeable = {is_writable}
eadnet.load("camvid-paper", "native", "float32", 2)(image)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) * 1024 < limit_mb * 1e6


@for_each_model
@pytest.mark.parametrize("crop_pixels", [1, 3, 11])
def test_an_odd_size_changes_few_labels(name, crop_pixels):
    image, segmenter = load_sample((640, 848)), eadnet.load(name, "native", "float32")
    whole, window = segmenter(image), np.s_[:-crop_pixels, :-crop_pixels]
    is_equal = segmenter(image[window]).labels == whole.labels[window]
    assert is_equal.mean() > 0.995
    # An uncertain label at the border also changes under a crop that needs no padding.
    is_confident = whole.confidence[window] > 0.8
    for border in np.s_[-8:], np.s_[:, -8:]:
        assert is_equal[border][is_confident[border]].mean() > 0.95
