"""Fitting the classifier's bias so that each class's predicted area matches its labeled area.

Class weights and the IoU loss make a network overestimate thin and rare classes. The bias is fitted
on training images, so that val stays held out.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from eadnet import nn
from eadnet.datasets.dataset import IGNORE
from eadnet.model.file import Model
from eadnet.model.geometry import round_side
from eadnet.training.augmentation.geometric import Crop, resize_image
from eadnet.training.data import LoadedSample, SampleCache

MAX_CROP_COUNT = 64
MIN_CROP_COUNT = 8
STEPS_PER_CROP = 20
"""A run gets one crop per this many steps, which keeps the fit to a few percent of its time."""
MAX_CROP_SIDE = 640
POINTS_PER_CROP = 4096
MAX_LOGIT_COUNT = 1 << 23
MAX_BIAS_CHANGE = 1.5
PRIOR_FRACTION = 3e-4
"""This fraction of the points is added to both areas, so that a tiny class barely changes."""
ITERATION_COUNT = 32
MAX_STEP = 0.2
HALF_STRENGTH_IMAGE_COUNT = 50
"""A run with this many images gets half of the fitted change. A network memorizes few images, and
then finds less of a rare class in new images than in those."""


def count_crops(step_count: int) -> int:
    """Return the number of crops that `match_areas` evaluates after a run of `step_count` steps."""
    crop_count = min(MAX_CROP_COUNT, step_count // STEPS_PER_CROP)
    return crop_count if crop_count >= MIN_CROP_COUNT else 0


@torch.no_grad()
def match_areas(model: Model, cache: SampleCache, sample_count: int, crop_count: int) -> Model:
    """Return `model` with its bias fitted on crops of the first `sample_count` cached samples."""
    if not crop_count:
        return model
    network, rng = nn.load(model).to(cache.device), np.random.default_rng(0)
    point_count = min(POINTS_PER_CROP, MAX_LOGIT_COUNT // (crop_count * len(model.classes)))
    points = []
    for crop_index in range(crop_count):
        crop = _draw_crop(cache.get_sample(crop_index * sample_count // crop_count), rng)
        points.append(_sample_points(network, crop, point_count, rng))
    logits, labels = map(torch.cat, zip(*points, strict=True))
    name = f"{model.architecture[-1].name}.conv.bias"
    strength = len(cache.samples) / (len(cache.samples) + HALF_STRENGTH_IMAGE_COUNT)
    bias = model.weights[name] + strength * fit_bias(logits, labels).cpu().numpy()
    return replace(model, weights={**model.weights, name: bias})


def fit_bias(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the bias, (classes,), under which `logits`, (N, classes), give each class as many
    points as `labels`, (N,), does."""
    class_count, prior = logits.shape[1], 1 + PRIOR_FRACTION * len(labels)
    expected_areas = labels.bincount(minlength=class_count) + prior
    bias, previous_error = logits.new_zeros(class_count), logits.new_zeros(class_count)
    step_sizes = logits.new_ones(class_count)
    for _ in range(ITERATION_COUNT):
        areas = (logits + bias).argmax(1).bincount(minlength=class_count) + prior
        error = (expected_areas / areas).log()
        # Halve the step after an overshoot, or an area that is sensitive to the bias oscillates.
        step_sizes = torch.where(error * previous_error < 0, step_sizes / 2, step_sizes)
        step = (step_sizes * error).clamp(-MAX_STEP, MAX_STEP)
        bias = (bias + step).clamp(-MAX_BIAS_CHANGE, MAX_BIAS_CHANGE)
        previous_error = error
    return bias


def _draw_crop(sample: LoadedSample, rng: np.random.Generator) -> Crop:
    """Return the whole sample if it fits, since errors at an image's border also count."""
    sample_hw = np.array(sample.labels.shape)
    window_hw = np.minimum(sample_hw, math.ceil(MAX_CROP_SIDE / sample.working_scale))
    corner_yx = rng.integers(sample_hw - window_hw + 1)
    slices = tuple(map(slice, corner_yx, corner_yx + window_hw))
    size_hw = [round_side(side * sample.working_scale) for side in window_hw]
    return Crop(resize_image(sample.image[slices], size_hw), sample.labels[slices], None)


def _sample_points(
    network: nn.EADNet, crop: Crop, point_count: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return the upsampled logits and the labels at random labeled pixels of `crop`."""
    size_wh = np.array(crop.labels.shape[::-1])
    points_xy = rng.integers(size_wh, size=(point_count, 2))
    grid = crop.image.new_tensor((points_xy + 0.5) * (2 / size_wh) - 1)[None, None]
    coarse_logits = network.coarse_logits(crop.image[None].to(memory_format=torch.channels_last))
    logits = functional.grid_sample(coarse_logits, grid, padding_mode="border", align_corners=False)
    labels = crop.labels[points_xy[:, 1], points_xy[:, 0]].long()
    return logits[0, :, 0].T[labels != IGNORE], labels[labels != IGNORE]
