"""A model that release 0.4.0 wrote still gives the labels that it gave then.

The model has random weights and every layer type. Never regenerate these fixtures.
"""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import eadnet

FIXTURE_DIRECTORY = Path(__file__).with_name("release_0_4_0")


# float32 rounding depends on the instruction set, and may break a near tie differently.
# 0.4.0 requantized int8 products in float32, which rounds differently from 16-bit fixed point.
@pytest.mark.parametrize(("precision", "min_agreement"), [("int8", 0.99), ("float32", 0.9995)])
def test_labels_are_unchanged(precision, min_agreement):
    segmenter = eadnet.load(FIXTURE_DIRECTORY / "model.safetensors", precision=precision)
    actual = segmenter(FIXTURE_DIRECTORY / "image.png").labels
    with Image.open(FIXTURE_DIRECTORY / f"labels_{precision}.png") as image:
        expected = np.asarray(image)
    assert len(np.unique(expected)) == len(segmenter.classes)
    assert (actual == expected).mean() >= min_agreement
