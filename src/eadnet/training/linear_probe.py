"""Initializing a new classifier by logistic regression on a pretrained network's features.

The gradients of a random classifier would distort those features during the first steps.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from eadnet import nn
from eadnet.datasets.dataset import IGNORE, Sample
from eadnet.model.file import Model
from eadnet.training.augmentation.geometric import Crop
from eadnet.training.augmentation.rendering import render_batch
from eadnet.training.augmentation.sampling import BatchSampler
from eadnet.training.config import Phase, Recipe
from eadnet.training.data import SampleCache
from eadnet.training.loss import compute_class_weights

CROP_COUNT = 20
MAX_CROP_SIDE = 192
MAX_LOGIT_COUNT = 1 << 18
"""Limits the product of the point count and the class count, and thereby the time of the fit."""
ITERATION_COUNT = 50
MOMENTUM = 0.85
WEIGHT_PENALTY = 4e-3
BIAS_PENALTY = 2e-4
"""Keeps the bias of a class that is in no crop finite."""


def initialize_classifier(
    model: Model, samples: Sequence[Sample], recipe: Recipe, class_pixels: Sequence[int], seed: int
) -> Model:
    """Return `model` with its classifier fitted on crops of `samples`, on the CPU."""
    assert recipe.crop
    recipe = replace(recipe, batch=CROP_COUNT, crop=min(recipe.crop, MAX_CROP_SIDE))
    with closing(SampleCache.for_model(model, samples, recipe, torch.device("cpu"))) as cache:
        sampler = BatchSampler(cache, recipe, model.classes, class_pixels, seed)
        phase = Phase(zoom=recipe.phases[0].zoom, jitter=0)
        crops = render_batch(cache, sampler.draw_batch(0, phase))
    features, labels = _extract_features(model, crops)
    if not len(labels):
        return model
    point_indices = torch.randperm(len(labels))[: math.ceil(MAX_LOGIT_COUNT / len(model.classes))]
    class_weights = compute_class_weights(torch.tensor(class_pixels, dtype=torch.float32))
    weight, bias = fit_logistic_regression(
        features[point_indices], labels[point_indices], class_weights
    )
    prefix = f"{model.architecture[-1].name}.conv"
    fitted = {f"{prefix}.weight": weight[..., None, None].numpy(), f"{prefix}.bias": bias.numpy()}
    return replace(model, weights={**model.weights, **fitted})


def fit_logistic_regression(
    features: Tensor, labels: Tensor, class_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the weight, (classes, channels), and the bias for `features`, (N, channels).

    This is Nesterov's method, preconditioned by Böhning's bound on the Hessian. An optimizer of
    `torch.optim` would first take seconds to import its compiler.
    """
    mean = features.mean(0)
    scale = (features - mean).square().mean().sqrt().clamp_min(1e-3)
    inputs = functional.pad((features - mean) / scale, (0, 1), value=1)
    weighted_inputs = inputs.T * class_weights[labels] / class_weights[labels].sum()
    penalties = torch.tensor([WEIGHT_PENALTY] * len(mean) + [BIAS_PENALTY])
    preconditioner = (weighted_inputs @ inputs / 2 + penalties.diag()).inverse()
    targets = functional.one_hot(labels, len(class_weights)).T
    parameters = velocity = torch.zeros(len(class_weights), len(penalties))
    for _ in range(ITERATION_COUNT):
        lookahead = parameters + MOMENTUM * velocity
        errors = (lookahead @ inputs.T).softmax(0) - targets
        gradient = errors @ weighted_inputs.T + penalties * lookahead
        velocity = MOMENTUM * velocity - gradient @ preconditioner
        parameters = parameters + velocity
    weight = parameters[:, :-1] / scale
    return weight, parameters[:, -1] - weight @ mean


@torch.no_grad()
def _extract_features(model: Model, crops: Crop) -> tuple[Tensor, Tensor]:
    """Return the classifier's inputs, (N, channels), and the labels, (N,), where there is one."""
    network = nn.load(model).train()  # The first steps also normalize by the batch's statistics.
    network.get_submodule(model.architecture[-1].name).conv = torch.nn.Identity()
    features = network.coarse_logits(crops.image.contiguous(memory_format=torch.channels_last))
    labels = functional.interpolate(crops.labels[:, None], features.shape[2:], mode="nearest-exact")
    is_labeled = labels[:, 0] != IGNORE
    return features.movedim(1, 3)[is_labeled], labels[:, 0][is_labeled].long()
