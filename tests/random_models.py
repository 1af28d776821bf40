"""Models with random weights, and the PyTorch reference for testing kernels."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from eadnet import nn
from eadnet.engine.calibration import find_ranges
from eadnet.engine.library import load_engine_library
from eadnet.model.architecture import build_architecture
from eadnet.model.bands import RGB_BANDS
from eadnet.model.colors import make_distinct_colors
from eadnet.model.file import Calibration, Model
from eadnet.model.weights import get_weight_shapes


@cache
def make_random_model(network="paper", class_count=5, seed=0, size="native", bands=RGB_BANDS):
    """Return a model with no neutral weights: PReLU slopes and BatchNorm scales take both signs."""
    architecture = network
    if isinstance(network, str):
        architecture = build_architecture(network, class_count, bands.image_channels)
    generator = np.random.default_rng(seed)

    def draw_weight(name, shape):
        if len(shape) == 4:
            return generator.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if name.endswith("running_var"):
            return generator.uniform(0.7, 1.5, shape)
        if name.endswith("norm.weight"):
            return generator.uniform(0.4, 1, shape) * generator.choice([-1, 1], shape)
        if name.endswith("prelu.weight"):
            return generator.uniform(-0.7, 1.1, shape)
        return generator.normal(0, 0.2, shape)

    weights = {
        name: draw_weight(name, shape).astype(np.float32)
        for name, shape in get_weight_shapes(architecture).items()
    }
    names = tuple(f"class {index}" for index in range(class_count))
    colors = make_distinct_colors(class_count)
    return Model("random", architecture, weights, names, colors, size, bands=bands)


def calibrate_model(model, *images):
    ranges = find_ranges(load_engine_library(), model, images, threads=1)
    return replace(model, calibration=Calibration(ranges, miou_change=0.0))


def make_noise_image(size_hw, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*size_hw, 3), np.uint8)


def to_batch(image):
    return torch.tensor(image).permute(2, 0, 1)[None] / 255


@torch.no_grad()
def compute_reference_logits(model, image, coarse=False):
    """Return (H, W, classes) logits from the plain PyTorch modules."""
    network = nn.load(model)
    batch = to_batch(image)
    logits = network.coarse_logits(network.pad_to_stride(batch)) if coarse else network(batch)
    return logits[0].permute(1, 2, 0).numpy()
