"""Training on thermal, float depth and four-band images."""

import numpy as np
import pytest
import tifffile
from PIL import Image

import eadnet
from eadnet.training.trainer import Budget, Request, train

LEVELS = np.array([0, 0.5, 1])


def encode_thermal(labels, noise):
    return (29_000 + 300 * LEVELS[labels] + 20 * noise[..., 0]).astype(np.uint16)


def encode_depth(labels, noise):
    return (4.5 - 3 * LEVELS[labels] + 0.2 * noise[..., 0]).astype(np.float32)


def encode_near_infrared(labels, noise):
    """Only the fourth band separates the classes."""
    samples = 110 + 12 * noise
    samples[..., 3] += 160 * LEVELS[labels] - 70
    return samples.astype(np.uint8)


@pytest.mark.parametrize(
    ("encode", "expected_bands"),
    [
        (encode_thermal, ("uint16", 1)),
        (encode_depth, ("float32", 1)),
        (encode_near_infrared, ("uint8", 4)),
    ],
)
def test_model_learns_raw_samples_and_records_their_bands(
    make_boxes, tmp_path, encode, expected_bands
):
    data, rng = make_boxes(), np.random.default_rng(0)
    for image_path in sorted(data.glob("images/*/*.png")):
        labels = np.array(Image.open(data / "masks" / image_path.relative_to(data / "images")))
        samples = encode(labels, rng.uniform(-1, 1, (*labels.shape, 4)))
        layout = {"planarconfig": "contig"} if samples.ndim == 3 else {}
        tifffile.imwrite(
            image_path.with_suffix(".tif"), samples, photometric="minisblack", **layout
        )
        image_path.unlink()
    result = train(Request(data, Budget(epochs=20), threads=1), tmp_path / "run")
    assert (result.model.bands.dtype, result.model.bands.count) == expected_bands
    assert result.evaluation.scores.miou > 70
    assert (eadnet.load(result.path)(samples).labels == labels).mean() > 0.9
