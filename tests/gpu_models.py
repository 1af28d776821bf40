"""Models that reach the GPU engine's rarely used paths."""

from dataclasses import replace

import numpy as np
from random_models import make_random_model

from eadnet.model.architecture import IMAGE, Block, ConcatConv, Depthwise, Merge, Pointwise
from eadnet.model.bands import Bands

CLASS_COUNT = 11
"""That of the bundled models, so that the tests share compiled kernels."""

MINIMAL_ARCHITECTURE = (
    ConcatConv("stem", IMAGE, 16),
    Pointwise("classifier", ("stem",), CLASS_COUNT),
)

UNUSUAL_CLASS_COUNT = 150
UNUSUAL_ARCHITECTURE = (
    ConcatConv("stem", IMAGE, 16),
    Depthwise("skip", "stem", 2),
    Pointwise("projected", ("skip",), 48),
    Merge("doubled", "skip", "skip"),
    ConcatConv("down4", "stem", 64),
    Depthwise("down8", "down4", 2),
    Block("first_reader", "down8", 1),
    Block("second_reader", "down8", 6),
    Merge("sum", "first_reader", "second_reader"),
    Depthwise("down16", "sum", 2),
    ConcatConv("odd32", "down16", 128),
    Block("deep", "odd32", 1),
    Pointwise("wide", ("deep",), 272, activated=True),
    Depthwise("odd64", "wide", 2),
    Pointwise("narrow", ("odd64",), 48),
    Merge("up4", "projected", "narrow", activated=True),
    Pointwise("classifier", ("up4", "doubled", "down4"), UNUSUAL_CLASS_COUNT),
)


SENSOR_BANDS = {
    "gray": Bands("uint8", ((0, 255),)),
    "thermal": Bands("uint16", ((32000, 34000),)),
    "depth": Bands("float32", ((-0.5, 8),)),
    "near_infrared": Bands("uint8", ((0, 255),) * 4),
    "multispectral": Bands("uint16", ((0, 1023), (100, 4000), (50, 900), (0, 60000))),
}


def make_sensor_model(bands):
    stem = ConcatConv("stem", IMAGE, 16, bands.image_channels)
    return make_random_model((stem, *MINIMAL_ARCHITECTURE[1:]), CLASS_COUNT, bands=bands)


def make_sensor_image(bands, size_hw):
    """Samples exceed the ranges where the dtype allows it, and floats include NaN and infinity."""
    lows, highs = np.transpose(bands.ranges)
    samples = np.random.default_rng(0).uniform(lows * 0.99, highs * 1.01, (*size_hw, bands.count))
    if bands.dtype == "float32":
        samples[0, :3, 0] = np.nan, np.inf, -np.inf
        return samples.astype(np.float32)
    return samples.clip(0, np.iinfo(bands.dtype).max).astype(bands.dtype)


def replace_weight(model, name, index, value):
    array = model.weights[name].copy()
    array[index] = value
    return replace(model, weights={**model.weights, name: array})


def make_unusual_model():
    """The stem's last channel is always positive, so it is stored less its offset."""
    model = make_random_model(UNUSUAL_ARCHITECTURE, UNUSUAL_CLASS_COUNT)
    return replace_weight(model, "stem.norm.bias", -1, 4.0)


def make_nearly_constant_model():
    """One channel varies by about 1 around 2000, and the classifier subtracts that mean."""
    model = make_random_model(MINIMAL_ARCHITECTURE, CLASS_COUNT)
    model = replace_weight(model, "stem.norm.bias", -1, 2000.0)
    gains = model.weights["classifier.conv.weight"][:, -1, 0, 0]
    return replace_weight(model, "classifier.conv.bias", slice(None), -2000 * gains)
